"""The one interface through which the stages run, on Ray or in this process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.methods.base import Build, TrainingData
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.progress import Progress
from cfr_ray.training.schedule import Schedule

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)
Step = Callable[[Any], Iterable[Any]]
"""Runs in CPU tasks, and turns each item into any number of items for the next step."""


class Work(Protocol[Result_co]):
    """One unit for an encoder. It may be run twice, so it writes only files of its own."""

    def run(self, model: LoadedModel) -> Result_co: ...


class Pending(Protocol[Result_co]):
    def result(self) -> Result_co: ...


@dataclass(frozen=True)
class TrainingPlan:
    settings: Settings
    data: TrainingData
    folder: Location
    """For its checkpoint and its result."""
    build: Build | None = None
    """In place of the method's own `trainable`."""

    @property
    def steps(self) -> int:
        return Schedule(len(self.data.rows) - self.data.anchors, self.settings.train).steps

    def run(self, model: LoadedModel, report: Callable[[int], None]) -> None:
        """On every worker of a process group."""
        from cfr_ray.training.loop import TrainingLoop

        settings, data, device = self.settings, self.data, model.device
        loop = TrainingLoop(
            data.rows, settings.train, self.folder, device, report, data.validation, data.anchors
        )
        build = partial(self.build, model.method) if self.build else model.method.trainable
        loop.run(lambda dtype: build(settings, data, device, dtype))


class Executor(Protocol):
    def has_gpu(self) -> bool: ...

    def side_by_side(self, trainings: Sequence[Settings]) -> int:
        """How many of the first of these can train at once. Refuses one that never can."""

    def warm_up(self, settings: Settings, trainings: Sequence[Settings]) -> None:
        """Begin to start an encoder, and the workers for these trainings, without waiting."""

    def stream(
        self, settings: Settings, items: Sequence[Any], *steps: Step, local: bool = False
    ) -> Iterator[Any]:
        """Pass the items through the steps, and run the `Work` that comes out on the encoders.

        Results come in no set order. With `local`, the steps read this machine's disk.
        """

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Pending[Result]:
        """Begin a CPU task. An argument that is `Pending` arrives as its result."""

    def submit_central(
        self, function: Callable[..., Result], *arguments: Any, gpu: bool | None = None
    ) -> Pending[Result]:
        """The same in the RouterActor.

        If `gpu` is given, it is passed on as true only where it is and the cluster has a GPU. That
        never depends on whether one is free, since the device shows in a result's last bits.
        """

    def train(
        self, plans: Sequence[TrainingPlan], advance: Callable[[int], None]
    ) -> list[Exception | None]:
        """Run these side by side, and return how each ended. `advance` is told of new steps."""

    def rest(self) -> None:
        """Between two calls: keep the processes, and give back the GPUs' memory."""

    def stop_workers(self) -> None:
        """End the encoders and the training workers. They start again when they are needed."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Context:
    """What every stage of one command is given."""

    executor: Executor
    scratch: Location
    """A folder in the cache, which goes when the command ends."""
    progress: Progress
