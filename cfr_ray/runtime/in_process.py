"""Running the stages in this process, for work that is too small to be worth starting Ray."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.errors import SettingsError
from cfr_ray.runtime.executor import Executor, Pending, Result, Step, TrainingPlan
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.private_home import LOOPBACK


class InProcess(Executor):
    """It keeps its model between calls. One thread may use it at a time."""

    def __init__(self) -> None:
        self._model: LoadedModel | None = None

    def model(self, settings: Settings) -> LoadedModel:
        import torch

        on_gpu = settings.cluster.gpus_per_worker != 0 and self.has_gpu()
        device = torch.device("cuda" if on_gpu else "cpu")
        self._model = LoadedModel.reusing(self._model, settings, device)
        return self._model

    def has_gpu(self) -> bool:
        import torch

        return torch.cuda.is_available()

    def side_by_side(self, trainings: Sequence[Settings]) -> int:
        if any(settings.train.workers > 1 for settings in trainings):
            raise SettingsError("One process is one worker. Lower train.workers.")
        return 1

    def warm_up(self, settings: Settings, trainings: Sequence[Settings]) -> None:
        """There is nothing to start."""

    def stream(
        self, settings: Settings, items: Sequence[Any], *steps: Step, local: bool = False
    ) -> Iterator[Any]:
        work: Iterable[Any] = items
        for step in steps:
            work = chain.from_iterable(map(step, work))
        return (unit.run(self.model(settings)) for unit in work)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Pending[Result]:
        done: Future[Result] = Future()
        done.set_result(function(*(a.result() if isinstance(a, Future) else a for a in arguments)))
        return done

    def submit_central(
        self, function: Callable[..., Result], *arguments: Any, gpu: bool | None = None
    ) -> Pending[Result]:
        return self.submit(function, *arguments, *([] if gpu is None else [gpu and self.has_gpu()]))

    def train(
        self, plans: Sequence[TrainingPlan], advance: Callable[[int], None]
    ) -> list[Exception | None]:
        import torch.distributed as dist

        self.stop_workers()
        for plan in plans:
            model = self.model(plan.settings)
            os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", GLOO_SOCKET_IFNAME=LOOPBACK)
            if not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            plan.run(model, lambda steps: advance(1))
        return [None] * len(plans)

    def stop_workers(self) -> None:
        if self._model:
            self._model.free_gpu()

    def rest(self) -> None:
        self.stop_workers()

    def close(self) -> None:
        self.stop_workers()
