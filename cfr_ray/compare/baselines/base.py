"""What a baseline is, and what it may ask of the experiment that it is measured in."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded, RowReader
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.heads.readout import Readout
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.methods.base import Method, TrainingData
from cfr_ray.routing.kind import row_count
from cfr_ray.routing.moments import Features
from cfr_ray.routing.router import Route
from cfr_ray.training.trainable import TrainableModel

if TYPE_CHECKING:
    import torch


class Loaded(Protocol):
    """The agent's model in an encoder. A function that is given it must survive pickling."""

    @property
    def device(self) -> torch.device: ...

    @property
    def engine(self) -> Engine: ...


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A domain's test rows, or its validation rows."""

    name: str
    domain: str
    features: Features
    stages: range
    """Those at which they are scored."""

    def __len__(self) -> int:
        return row_count(self.features)


Build = Callable[[Method, Settings, TrainingData, "torch.device", "torch.dtype"], TrainableModel]
"""Another way to make the model that trains. After the method come `trainable`'s arguments."""
Choose = Callable[[int, HeldOut], list[Route]]
"""From a stage and some rows to a route for each."""
Prompts = Callable[[Sample], Mapping[int, Sample]]
"""From a row to the prompts to put to the backbone, by stage."""
AnswerFunction = Callable[[Loaded, Weights, Sequence[Encoded | Sample]], list[str]]
"""From an expert and the rows that were routed to it, to their answers."""


@dataclass(frozen=True)
class Form:
    """How a baseline's rows differ from the agent's. Rows of one form are encoded once."""

    name: str
    rewrite: Callable[[str, Sample], Sample]
    """Given a row's domain, and the row."""
    encoder: Callable[[Loaded, Sequence[Sample]], list[Encoded]] | None = None


@dataclass(frozen=True)
class Part:
    """Some of a domain's training rows."""

    domain: str
    positions: Sequence[int] | None = None
    """None is all."""
    form: Form | None = None


@dataclass(frozen=True)
class TrainedExpert:
    weights: Weights
    """With the shared weights that its training left, if any."""
    seconds: float
    """Of training, with that of the experts that it started from."""
    size: int


@dataclass(frozen=True)
class ReleasedExpert:
    """What `learn` makes of a domain."""

    lora: TrainedExpert | None
    readout: Readout
    size: int
    """Of its head, and of that head's moments."""


@dataclass(frozen=True)
class Training:
    title: str
    """Tells it from the method's other trainings or, if it is shared, from all shared ones."""
    domains: Sequence[str]
    """It takes as many steps as their own experts do, under their settings."""
    rows: Sequence[Part] = ()
    """In place of all of those domains' rows."""
    replayed: Sequence[Part] = ()
    """Every step adds as many of these as it has rows of its own."""
    start: TrainedExpert | None = None
    previous: ExpertSet | None = None
    """For a sequential method, as in `TrainingData`."""
    build: Build | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    """To the settings, by dotted key."""
    shared: bool = False
    """Whether other methods ask for the same one, so that it is kept after this method ends."""


class Experiment(Protocol):
    """The data and the stages, for one method at one learning rate.

    Whatever is costly is made once, and kept if the run is stopped.
    """

    settings: Settings
    names: list[str]
    """The domains, in learning order."""
    replay_rows: int

    def descriptions(self) -> list[str]: ...

    def training_rows(self, domain: str) -> Rows:
        """Without its validation rows."""

    def moments(self, domain: str) -> Files: ...

    def own_expert(self, domain: str) -> TrainedExpert:
        """A LoRA that saw this domain alone."""

    def released_expert(self, domain: str) -> ReleasedExpert: ...

    def train(self, training: Training) -> TrainedExpert: ...

    def compute(
        self,
        title: str,
        function: Callable[[Loaded, RowReader], Files],
        rows: Part,
        after: TrainedExpert,
    ) -> TrainedExpert:
        """Make an expert on an encoder, with no gradient steps. Its time adds to `after`'s."""

    def ask(
        self,
        rows: HeldOut,
        prompts: Prompts,
        max_tokens: int,
        experts: Mapping[int, Weights] = {},
    ) -> dict[tuple[int, int], str]:
        """The replies by (stage, row), from that stage's expert or else the plain backbone.

        A prompt that is too long gets "".
        """


@dataclass(frozen=True)
class Baseline:
    title: str
    choose: Choose
    experts: Mapping[str, Weights] = field(default_factory=dict)
    """By the names that its routes use."""
    seconds: float = 0.0
    size: int = 0
    staged: bool = True
    """False for a method that learns all domains at once, or none."""
    routes: bool = False
    """Whether its routes name domains."""
    readout: Mapping[str, Readout] = field(default_factory=dict)
    fallback: str | None = None
    answer: AnswerFunction | None = None
    """For experts that the agent's engine cannot run as they are. Each route then names one."""
    form: Form | None = None
    """Of the rows that `answer` is given."""


def over_own_experts(experiment: Experiment, title: str, choose: Choose, size: int = 0) -> Baseline:
    """A router of `size` bytes that picks among the domains' own experts."""
    own = {name: experiment.own_expert(name) for name in experiment.names}
    return over_experts(own, title, choose, size)


def over_experts(
    experts: Mapping[str, TrainedExpert], title: str, choose: Choose, size: int = 0
) -> Baseline:
    return Baseline(
        title,
        choose,
        {name: expert.weights for name, expert in experts.items()},
        sum(expert.seconds for expert in experts.values()),
        sum(expert.size for expert in experts.values()) + size,
        routes=True,
    )


def one_for_each_stage(
    title: str, experts: Sequence[Weights], seconds: float, size: int
) -> Baseline:
    """A stage's one expert answers all rows."""
    return Baseline(
        title,
        lambda stage, rows: all_to(rows, str(stage)),
        {str(stage): expert for stage, expert in enumerate(experts)},
        seconds,
        size,
    )


def derived(name: str, sources: Sequence[Weights], read: Callable[[], Files]) -> Weights:
    """Weights that are made from others, when and where they are read."""
    text = " ".join([name, *(each.checksum for each in sources)])
    return Weights(hashlib.sha256(text.encode()).hexdigest(), read)


def route_to(expert: str | None) -> Route:
    return Route({expert: 1.0} if expert else {}, {}, 0.0)


def all_to(rows: HeldOut, expert: str | None) -> list[Route]:
    return [route_to(expert)] * len(rows)


def size_of(files: Files) -> int:
    return sum(map(len, files.values()))
