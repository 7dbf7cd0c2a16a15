"""What a continual-learning method gives the stages, and what it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cfr_ray.config.plugins import with_defaults
from cfr_ray.errors import InputError

if TYPE_CHECKING:
    import torch

    from cfr_ray.config.settings import Settings
    from cfr_ray.data.encoded import RowReader
    from cfr_ray.data.sample import Sample
    from cfr_ray.data.weights import Files, Weights
    from cfr_ray.inference.expert_set import ExpertSet
    from cfr_ray.inference.runner import ChunkedRunner, Runner
    from cfr_ray.models.memory import Footprint
    from cfr_ray.routing.moments import Features
    from cfr_ray.training.trainable import TrainableModel


@dataclass(frozen=True)
class TrainingData:
    """All that a method may read when it trains an expert. Nothing is read until it asks."""

    rows: RowReader
    has_images: bool
    start: Weights | None = None
    """The expert to go on from, as when a domain is extended."""
    domain: str = ""
    samples: Iterable[Sample] = ()
    """The same rows as text, without their pixels."""
    features: Callable[[], Features] = dict
    """The views of some thousands of the rows, or of all if they are fewer."""
    previous: ExpertSet | None = None
    """The release that this training builds on. Only a sequential method is given it."""
    validation: RowReader | None = None
    """Rows that are held out of `rows`. Corrections also serve as validation rows."""
    anchors: int = 0
    """How many of the last rows hold the expert to what it knew. Every step has some of them."""
    corrects: bool = False
    """A row's loss should be 0 once it is answered right, which ends the training."""


@dataclass(frozen=True)
class Resolution:
    pixels: int
    """The most that the backbone sees of one image."""
    more: str
    """The setting that raises it, as `KEY=VALUE`."""


class Method:
    """A method that is bound to a backbone. Making one loads no weights."""

    @property
    def notice(self) -> str | None:
        """What a user should know of how the backbone is run."""
        return None

    def inspect(self, sample: Sample, *, answers: bool) -> None:
        """Raise DataError if the backbone cannot take this sample. Its images may be unread."""

    def import_adapter(self, files: Files) -> tuple[Files, list[str]]:
        """Return an expert from elsewhere in this method's form, and warnings."""
        raise InputError(
            "--adapter is for method cf-router: this method's experts are not adapters."
        )

    def merge(self, experts: Mapping[str, Files]) -> Files:
        """Return one expert in place of these."""
        raise InputError("This agent's method cannot merge experts.")

    def image_bytes(self, device: torch.device) -> int:
        """The most that one encoded image takes in the cache."""
        return 0

    @property
    def resolution(self) -> Resolution | None:
        """If this is known, `learn` warns of images that are shrunk far."""
        return None

    def footprint(self, device: torch.device) -> Footprint | None:
        """The memory that it needs. If this is known, `learn` checks first that there is room."""
        return None

    def runner(self, device: torch.device) -> Runner | ChunkedRunner:
        raise NotImplementedError

    def trainable(
        self, settings: Settings, data: TrainingData, device: torch.device, dtype: torch.dtype
    ) -> TrainableModel:
        """`settings` are the domain's, which may differ from the method's in `train` and `data`."""
        raise NotImplementedError


def load_method(settings: Settings) -> Method:
    """This imports torch and transformers."""
    return with_defaults(settings.spec.load(settings), Method)
