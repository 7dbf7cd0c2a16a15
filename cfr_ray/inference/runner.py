"""What the engine asks of a loaded backbone, and the values that pass between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.weights import Mix

if TYPE_CHECKING:
    from cfr_ray.data.sample import Sample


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
    """One answer, finished or not. A runner fills in the fields after `sampling`."""

    row: Encoded
    mix: Mix
    sampling: Sampling = Sampling()
    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None
    log_chance: float = 0.0
    """Of its tokens together, by the model's own probabilities."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """What the method has to say beside the text."""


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

    @property
    def reuses_past(self) -> bool:
        """Whether its experts answer from the routing pass, so that `past` saves them work."""
