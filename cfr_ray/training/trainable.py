"""What the training loop asks of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.weights import Files

if TYPE_CHECKING:
    import torch

    from cfr_ray.config.settings import TrainSettings
    from cfr_ray.data.sample import Sample
    from cfr_ray.models.memory import PassMemory

    Rows = Sequence[Mapping[str, torch.Tensor]]


class TrainableModel:
    """The weights that train for one domain. A subclass extends `torch.nn.Module` first."""

    def __call__(self, rows: Rows) -> torch.Tensor:
        """Return the loss, summed over the rows' targets."""
        raise NotImplementedError

    def encode(self, samples: Sequence[Sample]) -> list[Encoded]:
        """Encode training rows again, for which the cache had no room."""
        raise NotImplementedError

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's groups, each with its `params` and `lr`."""
        raise NotImplementedError

    def export(self) -> dict[str, Files]:
        """Return the `expert`, and `shared` weights if the method changes any."""
        raise NotImplementedError

    def pass_memory(self) -> PassMemory | None:
        """Return an estimate of a pass's memory, from which the loop chooses the micro-batch."""
        return None

    def before_training(self, settings: TrainSettings, tokens: int) -> None:
        """Take the settings as fitted to the machine, and this worker's tokens in the whole run."""

    def compare_with(self, rows: Rows) -> None:
        """Take the step's other rows before each pass, for a loss that compares rows."""

    def after_step(self) -> None:
        """Called after each step of the optimiser."""

    @property
    def compares_rows(self) -> bool:
        """If not, the loop spares itself reading the rows for `compare_with`."""
        return type(self).compare_with is not TrainableModel.compare_with


def tensors_of(
    rows: Sequence[Encoded | Sample], model: TrainableModel
) -> list[dict[str, torch.Tensor]]:
    samples = [row for row in rows if not isinstance(row, Encoded)]
    fresh = iter(model.encode(samples) if samples else ())
    return [(row if isinstance(row, Encoded) else next(fresh)).tensors for row in rows]
