"""Running the stages in this process, for work that is too small to be worth starting Ray."""

import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.errors import SettingsError
from cfr_ray.runtime.executor import Executor, Pending, Result, Step, TrainingPlan, Work
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.private_home import LOOPBACK


class InProcess(Executor):
    """It keeps its model between calls. Threads take turns with that."""

    def __init__(self) -> None:
        self._model: LoadedModel | None = None
        self.lock = threading.RLock()

    def model(self, settings: Settings) -> LoadedModel:
        """Hold `lock` while you use it, if other threads may."""
        import torch

        on_gpu = settings.cluster.gpus_per_worker != 0 and self.has_gpu()
        device = torch.device("cuda" if on_gpu else "cpu")
        self._model = LoadedModel.reusing(self._model, settings, device)
        return self._model

    def run(self, settings: Settings, work: Work[Result]) -> Result:
        with self.lock:
            return self.model(settings).run(work)

    def has_gpu(self) -> bool:
        if not (shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl")):
            return False  # Importing torch would take seconds to say the same.
        import torch

        return torch.cuda.is_available()

    def check_room(self, settings: Settings) -> None:
        if settings.train.workers > 1:
            raise SettingsError("One process is one worker. Lower train.workers.")

    def map(self, items: Sequence[Any], *steps: Step) -> Iterator[Any]:
        results: Iterable[Any] = items
        for step in steps:
            results = chain.from_iterable(map(step, results))
        return iter(results)

    def stream(
        self, settings: Settings, items: Sequence[Any], *steps: Step, local: bool = False
    ) -> Iterator[Any]:
        return (self.run(settings, work) for work in self.map(items, *steps))

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Pending[Result]:
        done: Future[Result] = Future()
        done.set_result(function(*(a.result() if isinstance(a, Future) else a for a in arguments)))
        return done

    def submit_central(
        self, function: Callable[..., Result], *arguments: Any, gpu: bool | None = None
    ) -> Pending[Result]:
        return self.submit(function, *arguments, *([] if gpu is None else [gpu and self.has_gpu()]))

    def train(
        self, plans: Sequence[TrainingPlan], scratch: Location, advance: Callable[[int], None]
    ) -> list[Exception | None]:
        import torch.distributed as dist

        self.close()
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", GLOO_SOCKET_IFNAME=LOOPBACK)
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for plan in plans:
            plan.run(self.model(plan.settings), lambda steps: advance(1))
        return [None] * len(plans)

    def close(self) -> None:
        """Give back the GPU's memory. On a CPU, the model stays loaded."""
        with self.lock:
            if self._model:
                self._model.free_gpu()
