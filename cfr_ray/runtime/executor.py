"""The one interface through which the stages run, on Ray or in this process."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.methods.base import TrainingData
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.progress import Progress
from cfr_ray.training.schedule import Schedule
from cfr_ray.training.trainable import TrainableModel

if TYPE_CHECKING:
    import torch

MOST_ROWS_HERE, MOST_IMAGES_HERE = 20_000, 2_000
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)
Step = Callable[[Any], Iterable[Any]]
"""Runs on a CPU, and turns each item into any number of items for the next step."""


class Work(Protocol[Result_co]):
    """One unit of work for an encoder. It may be run twice, so it writes only files of its own."""

    def run(self, model: LoadedModel) -> Result_co: ...


class Pending(Protocol[Result_co]):
    def result(self) -> Result_co: ...


class Size(NamedTuple):
    """How much a stage has to do, which decides whether it is worth starting Ray."""

    rows: int = 0
    images: int = 0
    trains: bool = False
    """Whether weights will train on these rows, for which Ray starts in any case."""

    @property
    def is_large(self) -> bool:
        """Whether it is too much for one process on a CPU."""
        return self.rows > MOST_ROWS_HERE or self.images > MOST_IMAGES_HERE


@dataclass(frozen=True)
class TrainingPlan:
    settings: Settings
    data: TrainingData
    folder: Location
    """For its checkpoint and its result."""

    @property
    def steps(self) -> int:
        return Schedule(len(self.data.rows) - self.data.anchors, self.settings.train).steps

    def trainable(self, model: LoadedModel, dtype: "torch.dtype") -> TrainableModel:
        return model.method.trainable(self.settings, self.data, model.device, dtype)

    def run(self, model: LoadedModel, report: Callable[[int], None]) -> None:
        """Train on every worker of a process group. `report` is told the steps taken so far."""
        from cfr_ray.training.loop import TrainingLoop

        data, settings = self.data, self.settings.train
        loop = TrainingLoop(
            data.rows, settings, self.folder, model.device, report, data.validation, data.anchors
        )
        loop.run(lambda dtype: self.trainable(model, dtype))


class Executor(ABC):
    def sized(self, settings: Settings, size: Size) -> "Executor":
        """The executor for a stage of this size."""
        return self

    def without_backbone(self, settings: Settings, size: Size) -> Settings:
        """Return the settings for a stage that loads no backbone, and so may do without a GPU."""
        return settings

    @abstractmethod
    def has_gpu(self) -> bool: ...

    @abstractmethod
    def check_room(self, settings: Settings) -> None:
        """Raise SettingsError for a training whose workers could never start."""

    @abstractmethod
    def map(self, items: Sequence[Any], *steps: Step) -> Iterator[Any]:
        """Pass the items through the steps on CPUs. Results come in no set order."""

    @abstractmethod
    def stream(
        self, settings: Settings, items: Sequence[Any], *steps: Step, local: bool = False
    ) -> Iterator[Any]:
        """Pass the items through the steps, and run the `Work` that comes out on the encoders.

        Results come in no set order. With `local`, the steps read this machine's disk.
        """

    @abstractmethod
    def submit(self, function: Callable[..., Result], *arguments: Any) -> Pending[Result]:
        """Begin a CPU task. An argument that is `Pending` arrives as its result."""

    @abstractmethod
    def submit_central(
        self, function: Callable[..., Result], *arguments: Any, gpu: bool | None = None
    ) -> Pending[Result]:
        """The same in the RouterActor.

        If `gpu` is given, the function is also told whether to use one: where it is true and there
        is a GPU, busy or not. The device shows in a result's last bits, so it must not vary.
        """

    @abstractmethod
    def train(
        self, plans: Sequence[TrainingPlan], scratch: Location, advance: Callable[[int], None]
    ) -> list[Exception | None]:
        """Run the trainings, and return how each ended. `advance` is told of new steps."""

    def close(self) -> None:  # noqa: B027
        """Give back what the executor holds."""


@dataclass(frozen=True)
class Context:
    """What every stage of one command is given."""

    executor: Executor
    scratch: Location
    """A folder in the cache, which goes when the command ends."""
    progress: Progress
    began: float = field(default_factory=time.time)
    """In seconds since 1970."""
