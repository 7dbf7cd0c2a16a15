"""What the device at hand can do at best, and how often a program waits for it."""

import time
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cfr_ray.models.hardware import inference_dtype, local_device

DEVICE = local_device()
DTYPE = inference_dtype("auto", DEVICE)
READS = {"item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


def now() -> float:
    """Return the time, once the device has finished its work."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], runs: int) -> float:
    """Return the median time of `work`. A first run is left out."""
    work()
    times = []
    for _ in range(runs):
        began = now()
        work()
        times.append(now() - began)
    return median(times)


@dataclass(frozen=True)
class Card:
    bytes_a_second: float
    flops: float

    @classmethod
    def measured(cls, *, tiny: bool) -> "Card":
        """Time one large copy and one large product. A data sheet's figures are a little higher."""
        side, size = (256, 2**22) if tiny else (8192, 2**31)
        source, target = torch.zeros(2, size // 4, device=DEVICE)
        matrix = torch.randn(side, side, dtype=DTYPE, device=DEVICE)
        return cls(
            2 * size / seconds(lambda: target.copy_(source), 10),
            2 * side**3 / seconds(lambda: matrix @ matrix, 10),
        )

    def __str__(self) -> str:
        name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "The CPU"
        return f"{name}: {self.bytes_a_second / 1e9:,.0f} GB/s, {self.flops / 1e12:,.2f} TFLOPS"


@contextmanager
def host_reads() -> Iterator[Sized]:
    """Yield a list that gains an entry for each wait for the GPU.

    A CPU has no such waits, so there it gains one for each call that reads a tensor's values.
    """
    if DEVICE.type != "cuda":
        with _ReadCalls() as mode:
            yield mode.calls
        return
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


class _ReadCalls(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[str] = []

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call.__name__ in READS:
            self.calls.append(call.__name__)
        return call(*args, **kwargs or {})
