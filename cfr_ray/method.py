"""What a continual-learning method gives the stages, and the values that pass between them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np
    import torch

    from cfr_ray.data.sample import Sample
    from cfr_ray.settings import Settings

Files = dict[str, bytes]
"""An artifact's files, by name."""


@dataclass(frozen=True)
class Weights:
    """Stored weights, read only when they are needed."""

    checksum: str
    read: Callable[[], Files] = field(compare=False, repr=False)


Mix = tuple[tuple[Weights, float], ...]
"""The experts that answer a row, each with its share. Empty for the plain backbone."""


@dataclass
class Encoded:
    """A row after the frozen backbone has seen it."""

    tensors: dict[str, torch.Tensor]
    """What training and answering start from."""
    features: dict[str, np.ndarray] = field(default_factory=dict)
    """A vector per view. A row without images has no `image` view."""
    length: int = 1
    """The row's cost in a batch."""
    targets: int = 1
    """The number of terms that the row adds to the loss."""
    pooling_seconds: float = 0.0
    """What the features cost beyond encoding the images."""
    past: Any = None
    """What the runner kept of the routing pass, until the answer starts."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False


@dataclass(eq=False)
class Generation:
    """One answer in the making. A runner fills in the fields after `sampling`."""

    row: Encoded
    mix: Mix
    shared: Weights | None = None
    sampling: Sampling = Sampling()
    text: str = ""
    tokens: int = 0
    probabilities: dict[str, float] | None = None
    finish_reason: str | None = None


class RowReader(Protocol):
    def __len__(self) -> int: ...
    def read(self, position: int) -> Encoded | Sample: ...


@dataclass(frozen=True)
class Lesson:
    """What is known of a domain when its expert starts to train."""

    rows: RowReader = field(repr=False)
    has_images: bool
    labels: tuple[str, ...] = ()
    """The distinct answers, for a method that classifies."""
    start: Weights | None = None
    """The domain's old expert, when it is extended."""
    nearest: Weights | None = None
    """The expert of the most similar domain. This and the rest are for a sequential method."""
    shared: Weights | None = None
    earlier: tuple[Weights, ...] = ()


class Runner(Protocol):
    """A loaded backbone that encodes rows and answers them."""

    def encode(
        self,
        samples: Sequence[Sample],
        *,
        views: bool = True,
        answers: bool = False,
        past: bool = False,
    ) -> list[Encoded]:
        """Encode each distinct image once.

        `answers` adds what training needs, and `past` what an answer that starts soon may reuse.
        """

    def verify(self) -> None:
        """Raise SettingsError unless this runner computes what the model itself does."""

    def start(self, generations: Sequence[Generation]) -> None:
        """Begin these answers: all of them or, on an exception, none."""

    def advance(self, generations: Sequence[Generation]) -> None:
        """Take these started answers one step on, and forget all others."""


class Trainee(Protocol):
    """The weights that train for one domain. Also a `torch.nn.Module`."""

    def __call__(self, rows: Sequence[Mapping[str, torch.Tensor]]) -> torch.Tensor:
        """Return the loss summed over the rows' targets."""

    def encode(self, samples: Sequence[Sample]) -> list[Encoded]:
        """Encode training rows again, for which the cache had no room."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimiser's groups, each with its `params` and `lr`."""

    def export(self) -> dict[str, Files]:
        """Return the `expert`, and `shared` weights if the method changes any."""


def tensors_of(rows: Sequence[Encoded | Sample], trainee: Trainee) -> list[dict[str, torch.Tensor]]:
    samples = [row for row in rows if not isinstance(row, Encoded)]
    fresh = iter(trainee.encode(samples) if samples else ())
    return [(row if isinstance(row, Encoded) else next(fresh)).tensors for row in rows]


class Method(Protocol):
    """A method bound to settings. Making one loads no weights."""

    classifies: bool
    """Answers are class names, so a lesson lists them."""
    sequential: bool
    """Training reads the release that it builds on, so it holds the agent's lock."""

    def inspect(self, sample: Sample, *, answers: bool) -> None:
        """Raise InputError if the backbone cannot take this sample."""

    def check_adapter(self, files: Files) -> None:
        """Raise InputError unless this expert from elsewhere fits the backbone."""

    def image_bytes(self, *, on_gpu: bool) -> int:
        """The most that one encoded image takes in the cache."""

    def runner(self, device: torch.device) -> Runner: ...

    def trainee(self, lesson: Lesson, device: torch.device, dtype: torch.dtype) -> Trainee: ...


_METHODS = {
    "cf-router": ("cfr_ray.vlm.method", "CfRouter"),
    "lear": ("cfr_ray.lear.method", "Lear"),
}


def load_method(settings: Settings) -> Method:
    """Import the method only now: it brings torch and transformers."""
    module, name = _METHODS[settings.method]
    method: Method = getattr(import_module(module), name)(settings)
    return method
