"""Choosing, stage by stage, between this process and Ray.

Starting Ray and loading a model in its workers takes longer than a small job does. So a call that
trains no weights and has few rows never starts it, unless a cluster is named.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.runtime.executor import Executor, Pending, Result, Size, Step, TrainingPlan
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.process import is_remote


def is_cluster_named() -> bool:
    """Whether RAY_ADDRESS names a cluster, or the caller has started a Ray of its own."""
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return is_remote()
    from cfr_ray.runtime.ray_session import is_private

    return not is_private()


class Adaptive(Executor):
    def __init__(self, here: InProcess) -> None:
        self._here = here
        self._on_ray: Executor | None = None
        self._is_large = False
        """Whether a stage had so many rows that Ray should also sum their moments."""

    def sized(self, settings: Settings, size: Size) -> Executor:
        self._is_large |= size.is_large
        lacks_its_gpu = settings.cluster.gpus_per_worker and not self._here.has_gpu()
        asks_for_workers = size.rows and (settings.encode.workers or lacks_its_gpu)
        if size.is_large or size.trains or asks_for_workers or is_cluster_named():
            return self._ray()
        return self._here

    def without_backbone(self, settings: Settings, size: Size) -> Settings:
        return self._default().without_backbone(settings, size)

    def has_gpu(self) -> bool:
        return self._default().has_gpu()

    def check_room(self, settings: Settings) -> None:
        self._ray().check_room(settings)

    def map(self, items: Sequence[Any], *steps: Step) -> Iterator[Any]:
        return self._default().map(items, *steps)

    def stream(
        self, settings: Settings, items: Sequence[Any], *steps: Step, local: bool = False
    ) -> Iterator[Any]:
        return self.sized(settings, Size()).stream(settings, items, *steps, local=local)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Pending[Result]:
        return self._default().submit(function, *arguments)

    def submit_central(
        self, function: Callable[..., Result], *arguments: Any, gpu: bool | None = None
    ) -> Pending[Result]:
        return self._default().submit_central(function, *arguments, gpu=gpu)

    def train(
        self, plans: Sequence[TrainingPlan], scratch: Location, advance: Callable[[int], None]
    ) -> list[Exception | None]:
        return self._ray().train(plans, scratch, advance)

    def close(self) -> None:
        self._here.close()
        if self._on_ray:
            self._on_ray.close()

    def _default(self) -> Executor:
        return self._ray() if self._is_large or is_cluster_named() else self._here

    def _ray(self) -> Executor:
        from cfr_ray.runtime.on_ray import OnRay

        self._here.close()  # Its workers may need the GPU.
        self._on_ray = self._on_ray or OnRay()
        return self._on_ray
