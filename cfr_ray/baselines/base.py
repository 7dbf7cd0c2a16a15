"""What a baseline is, and what it may ask of the experiment that it is measured in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.routing.kind import row_count
from cfr_ray.routing.moments import Features
from cfr_ray.routing.router import Route

Choose = Callable[[int, str], list[Route]]
"""From a stage and a domain to a route for each of that domain's test rows."""
Prompts = Callable[[Sample], Mapping[int, Sample]]
"""From a test row to the prompts to put to the backbone, by stage."""


@dataclass(frozen=True)
class TrainedExpert:
    weights: Weights
    seconds: float
    """Of training, with that of the experts that it started from."""
    size: int


class Experiment(Protocol):
    """The data and the stages. Whatever is costly is made once, and kept if the run is stopped."""

    settings: Settings
    names: list[str]
    """The domains, in learning order."""
    descriptions: list[str]
    replay_rows: int

    def training_rows(self, domain: str) -> Rows: ...
    def test_features(self, domain: str) -> Features: ...
    def moments(self, domain: str) -> Files: ...
    def own_expert(self, domain: str) -> TrainedExpert: ...

    def train(
        self,
        title: str,
        domains: Sequence[str],
        replayed: Mapping[str, np.ndarray] = {},
        start: TrainedExpert | None = None,
    ) -> TrainedExpert:
        """Train on these domains for as many steps as their own experts take.

        `replayed` adds rows of other domains, by position, and no steps for them.
        """

    def ask_backbone(
        self, title: str, prompts: Mapping[str, Prompts], max_tokens: int
    ) -> dict[str, dict[tuple[int, int], str]]:
        """For each domain, the reply by (stage, test row). A prompt that is too long gets ""."""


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


def over_own_experts(experiment: Experiment, title: str, choose: Choose, size: int = 0) -> Baseline:
    """A router of `size` bytes that picks among the domains' own experts."""
    own = {name: experiment.own_expert(name) for name in experiment.names}
    return Baseline(
        title,
        choose,
        {name: expert.weights for name, expert in own.items()},
        sum(expert.seconds for expert in own.values()),
        sum(expert.size for expert in own.values()) + size,
        routes=True,
    )


def route_to(expert: str | None) -> Route:
    return Route({expert: 1.0} if expert else {}, {}, 0.0)


def all_to(experiment: Experiment, domain: str, expert: str | None) -> list[Route]:
    return [route_to(expert)] * row_count(experiment.test_features(domain))


def size_of(files: Files) -> int:
    return sum(map(len, files.values()))
