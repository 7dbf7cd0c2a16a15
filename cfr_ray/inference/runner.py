"""What the engine asks of a loaded backbone, and the values that pass between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.weights import Mix, Weights

if TYPE_CHECKING:
    from cfr_ray.data.sample import Sample, ToolCall
    from cfr_ray.inference.constraint import Constraint


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_k: int = 0
    """0 is all."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    """Keep each token's log-probability, with this many of its likeliest rivals."""
    constraint: Constraint | None = None
    tools: tuple[str, ...] = ()
    """Those that the answer may call, as in `Sample.tools`."""
    strict_tools: tuple[str, ...] = ()
    """The names of those whose calls must fit their schema even when no call is required."""
    must_call: bool = False
    several_calls: bool = True

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.constraint is not None


class Logprob(NamedTuple):
    """By the model's own probabilities, before any penalty, bias or constraint."""

    token: bytes
    logprob: float
    top: tuple[Logprob, ...] = ()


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
    fields: dict[str, float] = field(default_factory=dict)
    """For a whole answer in its expert's schema: by path, the evidence for each leaf."""
    outputs: dict[str, Any] = field(default_factory=dict)
    """What the method has to say beside the text."""
    logprobs: list[Logprob] = field(default_factory=list)
    calls: tuple[ToolCall, ...] = ()
    cached_tokens: int = 0
    """Of its prompt, which an earlier request had already read."""
    warnings: list[str] = field(default_factory=list)
    error: Exception | None = None
    state: Any = None
    """The runner's own."""

    @property
    def own_schema(self) -> str | None:
        """Its expert's schema, unless the request asks for another shape or offers tools."""
        is_free = not (self.sampling.is_constrained or self.sampling.tools or self.row.raw)
        return self.mix[0][0].schema if self.mix and is_free else None

    @property
    def out_of_context(self) -> bool:
        """Whether it was cut before its `max_tokens`, for lack of room beside its prompt."""
        return self.finish_reason == "length" and self.tokens < (self.sampling.max_tokens or 0)


class Encoder:
    """A loaded backbone that turns samples into tensors and views."""

    def encode(
        self,
        samples: Sequence[Sample],
        *,
        views: bool = True,
        answers: bool = False,
        past: bool = False,
    ) -> list[Encoded]:
        """Encode each distinct image once.

        `answers` adds what training needs. `past` says that the rows may soon be answered.
        """
        raise NotImplementedError

    def teach(self, rows: Sequence[Encoded], expert: Weights) -> None:
        """Add an expert's own probabilities to rows that were encoded for training.

        If it adds none, distilling learns only the expert's answers.
        """

    def verify(self) -> None:
        """Raise SettingsError unless this runner computes what the model itself does."""


class Runner(Encoder):
    """A loaded backbone that encodes rows and answers them."""

    def start(self, generations: Sequence[Generation]) -> None:
        """Begin these answers: all of them or, on an exception, none."""
        raise NotImplementedError

    def advance(self, generations: Sequence[Generation]) -> None:
        """Take these started answers one step on, and forget all others."""
        raise NotImplementedError


class ChunkedRunner(Encoder):
    """A runner that reads prompts in chunks, and admits answers by the memory that they need."""

    @property
    def problem(self) -> str | None:
        """Why it answers more slowly than it should, if it does. Any thread may ask."""
        return None

    def prepare(self, row: Sample | Encoded, mix: Mix, sampling: Sampling) -> Generation:
        """All that needs no weights, such as tokenising. Any thread may call it."""
        raise NotImplementedError

    def admit(self, generation: Generation) -> bool:
        """Reserve its memory. False if that has to wait for other answers to end."""
        raise NotImplementedError

    def keep(self, generations: Sequence[Generation]) -> None:
        """Forget all other answers."""
        raise NotImplementedError

    def step(self, tokens: int) -> int:
        """Extend each running answer, and read about so many tokens of prompts. Return their cost.

        An answer that fails gets its `error`.
        """
        raise NotImplementedError

    def allowance(self, running: int) -> int:
        """The tokens of prompts that a step should read beside so many running answers."""
        raise NotImplementedError

    def cost(self, row: Encoded) -> int:
        """Of encoding it, in tokens of a prompt."""
        raise NotImplementedError
