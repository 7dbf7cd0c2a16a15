"""What a replica does with a question off the decoding thread: decode, check, embed and route."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import TypeVar

from cfr_ray.config.settings import BackboneSettings
from cfr_ray.data.image_files import with_pages
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample
from cfr_ray.errors import DataError
from cfr_ray.inference.isolation import isolating
from cfr_ray.inference.request import Request
from cfr_ray.inference.routing import Routing
from cfr_ray.methods.base import Method

Result = TypeVar("Result")
_TEXTS_A_PASS, _IMAGES_A_PASS = 32, 4
_CHARACTERS_A_TOKEN = 8
_LEAST_THREADS = 4
"""For decoding and preparing, so that a few slow requests leave room for others."""


class Intake:
    """Images and texts have threads of their own, so a text never waits for someone's image."""

    def __init__(
        self, method: Callable[[], Method], routing: Routing, cores: int, backbone: BackboneSettings
    ) -> None:
        self._method, self._routing = method, routing
        self._most_characters = _CHARACTERS_A_TOKEN * backbone.max_tokens
        self.checks_all = False
        """Whether every request is held to the backbone's limits, which needs its tokeniser."""
        self._decoding, self._preparing = (
            ThreadPoolExecutor(max(_LEAST_THREADS, cores), initializer=_use_one_core)
            for _ in range(2)
        )
        self._texts, self._images = (SimpleQueue[tuple[Request, Future[None]]]() for _ in range(2))
        lanes = [(self._texts, _TEXTS_A_PASS), (self._images, _IMAGES_A_PASS)] * max(1, cores // 4)
        self.threads = [threading.Thread(target=self._run, args=at, daemon=True) for at in lanes]
        for thread in self.threads:
            thread.start()

    async def take(self, request: Request) -> None:
        """Refuse a bad request, and route it unless that needs the backbone."""
        sample, loop = request.row, asyncio.get_running_loop()
        assert isinstance(sample, Sample)
        decoded: dict[Picture, Picture] = {}
        if sample.images:
            sample = await loop.run_in_executor(self._decoding, with_pages, sample)
        for picture in sample.images:  # One at a time, so that other requests' come in between.
            decoded[picture] = await loop.run_in_executor(self._decoding, _decoded, picture)
        request.row = replace(sample, images=tuple(map(decoded.__getitem__, sample.images)))
        (self._images if decoded else self._texts).put((request, taken := Future[None]()))
        await asyncio.wrap_future(taken)

    async def check_for_backbone(self, request: Request) -> None:
        """For a request that goes to the backbone after all."""
        if isinstance(request.row, Sample) and not self.checks_all:
            await self.aside(self._inspect_for_backbone, request.row)

    async def aside(self, action: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._preparing, action, *arguments)

    def _run(self, queue: SimpleQueue[tuple[Request, Future[None]]], size: int) -> None:
        _use_one_core()
        while True:
            self._take_batch(queue, size)

    def _take_batch(self, queue: SimpleQueue[tuple[Request, Future[None]]], size: int) -> None:
        arrivals = [queue.get()]
        with suppress(Empty):
            while len(arrivals) < size:
                arrivals.append(queue.get_nowait())
        waiting = {r: future for r, future in arrivals if future.set_running_or_notify_cancel()}
        for action in (self._inspect, self._route):
            for request, error in isolating(action, list(waiting)):
                waiting.pop(request).set_exception(error)
        for future in waiting.values():
            future.set_result(None)

    def _inspect(self, requests: Sequence[Request]) -> None:
        for request in requests:
            assert isinstance(request.row, Sample)
            if self.checks_all or self._routing.needs_backbone(request):
                self._inspect_for_backbone(request.row)
                continue
            characters = sum(len(turn.text) for turn in request.row.turns)
            if characters > self._most_characters:
                raise DataError(
                    f"too long: it has {characters:,} characters, and the limit is "
                    f"{self._most_characters:,} ({_CHARACTERS_A_TOKEN} × backbone.max_tokens)"
                )

    def _inspect_for_backbone(self, sample: Sample) -> None:
        self._method().inspect(sample, answers=False)

    def _route(self, requests: Sequence[Request]) -> None:
        self._routing.route([r for r in requests if not self._routing.needs_backbone(r)])


def _decoded(picture: Picture) -> Picture:
    image = picture.load()
    return replace(picture, decoded=image, size=image.size)


def _use_one_core() -> None:
    """With more OpenMP threads than cores, those of decoding would sleep between operations."""
    import torch

    torch.get_num_threads()  # A thread's first call takes over the process's setting.
    torch.set_num_threads(1)
