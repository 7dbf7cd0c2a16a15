"""Running the stages on Ray: Ray Data encodes, tasks and the RouterActor sum, Ray Train trains."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, Generic

import ray

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.errors import CfrError, TrainingError
from cfr_ray.runtime import resources
from cfr_ray.runtime.executor import Executor, Pending, Result, Size, Step, TrainingPlan
from cfr_ray.runtime.gpu_wait import announce_wait
from cfr_ray.runtime.ray_session import ray_session
from cfr_ray.runtime.resources import RETRIES, ROUTER_PART, Workers
from cfr_ray.runtime.router_actor import RouterActor
from cfr_ray.training.result import is_finished

if TYPE_CHECKING:
    from cfr_ray.runtime.trainer import Run

_TASK_CPUS = 0.4  # Less than `Workers.reserved_cpus` leaves on any node.
_UNSEEN_CACHE = (
    "Training left no result. On a cluster, set cache.dir to a place that every node reaches, "
    "such as s3://bucket/cache."
)


@dataclass(frozen=True)
class _Pending(Generic[Result]):
    reference: Any
    actor: Any = None
    """Held so that it lives until the result is there."""

    def result(self) -> Result:
        try:
            result: Result = ray.get(self.reference)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, CfrError | OSError):
                raise error.cause from None  # As it was raised, and not wrapped in Ray's error.
            raise
        return result


class OnRay(Executor):
    """It starts or joins Ray, which then stays until `close`."""

    def __init__(self) -> None:
        self._session = ExitStack()
        self._session.enter_context(ray_session())
        self._router: Any = None

    def without_backbone(self, settings: Settings, size: Size) -> Settings:
        on_cpus = resources.has_cpu_workers() and not size.is_large
        return resources.without_gpus(settings) if on_cpus else settings

    def has_gpu(self) -> bool:
        return resources.cluster_gpus() > 0

    def check_room(self, settings: Settings) -> None:
        Workers.for_training(settings)

    def map(self, items: Sequence[Any], *steps: Step) -> Iterator[Any]:
        from cfr_ray.runtime.encoder import results_of, through_steps

        return results_of(through_steps(items, steps, local=False)) if items else iter(())

    def stream(
        self, settings: Settings, items: Sequence[Any], *steps: Step, local: bool = False
    ) -> Iterator[Any]:
        from cfr_ray.runtime.encoder import results_of, through_encoders, through_steps

        if not items:
            return iter(())
        work = through_steps(items, steps, local=local)
        return results_of(through_encoders(work, settings, len(items)))

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Pending[Result]:
        task = ray.remote(function).options(num_cpus=_TASK_CPUS)
        return _Pending(task.remote(*_references(arguments)))

    def submit_central(
        self, function: Callable[..., Result], *arguments: Any, gpu: bool | None = None
    ) -> Pending[Result]:
        if gpu and self.has_gpu():
            announce_wait(ROUTER_PART)
            # It ends with its result, since even its small share would block a training worker.
            actor = _router_actor(ROUTER_PART)
            reference = actor.call_on_gpu.remote(function, *_references(arguments), True)
            return _Pending(reference, actor)
        self._router = self._router or _router_actor(0)
        flag = [] if gpu is None else [False]
        reference = self._router.call.remote(function, *_references(arguments), *flag)
        return _Pending(reference, self._router)

    def train(
        self, plans: Sequence[TrainingPlan], scratch: Location, advance: Callable[[int], None]
    ) -> list[Exception | None]:
        from cfr_ray.runtime.trainer import Run

        errors: dict[Location, Exception | None] = {}
        for _, same_workers in groupby(plans, lambda plan: plan.settings.train.workers):
            runs = [
                Run(own, workers, scratch / os.urandom(8).hex())
                for own, workers in side_by_side(list(same_workers))
            ]
            announce_wait(runs[0].workers.count * runs[0].workers.gpus)
            for run, error in zip(runs, _fit_all(runs, advance), strict=True):
                errors |= {plan.folder: error or TrainingError(_UNSEEN_CACHE) for plan in run.plans}
        return [None if is_finished(plan.folder) else errors[plan.folder] for plan in plans]

    def close(self) -> None:
        self._router = None
        self._session.close()


def side_by_side(plans: Sequence[TrainingPlan]) -> list[tuple[Sequence[TrainingPlan], Workers]]:
    """Deal plans with the same `train.workers` to as many runs as the cluster has room for."""
    settings = plans[0].settings
    fitting = resources.room(settings) // Workers.for_training(settings).slots(settings)
    runs = max(1, min(len(plans), fitting))
    workers = Workers.for_training(settings, runs * settings.train.workers)
    return [(plans[first::runs], workers) for first in range(runs)]


def _fit_all(runs: Sequence["Run"], advance: Callable[[int], None]) -> list[Exception | None]:
    """Each has a thread. On the main one, Ray Train would take Ctrl-C for a clean exit."""
    ends, steps = [Future[Exception | None]() for _ in runs], 0

    def fit(run: "Run", end: Future[Exception | None]) -> None:
        try:
            end.set_result(run.fit())
        except Exception as error:
            end.set_result(error)

    try:
        for run, end in zip(runs, ends, strict=True):
            run.begin()
            threading.Thread(target=fit, args=(run, end), daemon=True).start()
        while wait(ends, timeout=1).not_done:
            with suppress(OSError, ValueError):  # A bucket's file may change while it is read.
                advance((taken := sum(run.steps for run in runs)) - steps)
                steps = taken
    finally:
        for run in runs:
            run.stop()
    return [end.result() for end in ends]


def _router_actor(gpus: float) -> Any:
    options = {"num_cpus": 0, "num_gpus": gpus, "max_restarts": -1, "max_task_retries": RETRIES}
    return ray.remote(RouterActor).options(**options).remote()


def _references(arguments: Sequence[Any]) -> list[Any]:
    """An argument that was computed in this process is passed as its value."""
    pending = (each.reference if isinstance(each, _Pending) else each for each in arguments)
    return [each.result() if isinstance(each, Future) else each for each in pending]
