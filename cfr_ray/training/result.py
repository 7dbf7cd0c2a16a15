"""What a training leaves in its folder, until its domain is released."""

import math
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field

from cfr_ray.data.location import Location
from cfr_ray.data.weights import Files

_FILE = "result"


@dataclass(frozen=True)
class TrainingResult:
    weights: dict[str, Files]
    """As `TrainableModel.export` gives them. Empty if training diverged."""
    losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    """What the steps took, without start-up."""
    validation_losses: dict[int, float] = field(default_factory=dict)
    """By step."""

    def save(self, folder: Location) -> None:
        (folder / _FILE).write_whole(pickle.dumps(self))


def best_step(validation_losses: Mapping[int, float]) -> int | None:
    """The step with the lowest loss. None if no loss is finite."""
    finite = [step for step, loss in validation_losses.items() if math.isfinite(loss)]
    return min(finite, key=validation_losses.__getitem__, default=None)


def read_expert(folder: Location) -> Files:
    return load_result(folder).weights["expert"]


def is_finished(folder: Location) -> bool:
    return (folder / _FILE).is_file()


def load_result(folder: Location) -> TrainingResult:
    result: TrainingResult = pickle.loads((folder / _FILE).read())
    return result
