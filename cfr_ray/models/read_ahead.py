"""Preparing a GPU's next inputs on other threads while it works."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 8


def read_ahead(
    prepare: Callable[[Item], Result], items: Iterable[Item], ahead: int, device: torch.device
) -> Iterator[Result]:
    """As `map`, in order, with up to `ahead` further items being prepared meanwhile.

    The caller's thread draws the items, and prepares the first, since a tokeniser's first call
    may change its options. Where the model runs on the CPU, it has the cores already, so nothing
    is prepared ahead.
    """
    if device.type == "cpu":
        yield from map(prepare, items)
        return
    items = iter(items)
    yield from map(prepare, islice(items, 1))
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(min(_MOST_THREADS, torch.get_num_threads())) as pool:
        for item in items:
            pending.append(pool.submit(prepare, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
