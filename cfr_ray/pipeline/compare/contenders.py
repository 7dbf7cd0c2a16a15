"""Each method of the comparison, as its choice of expert for each test row at each stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from cfr_ray.method import Weights
from cfr_ray.pipeline.answering import TestSet
from cfr_ray.pipeline.compare.parts import Expert, Parts, size_of
from cfr_ray.pipeline.compare.prompted import prompted_picks
from cfr_ray.routing.moments import load_moments
from cfr_ray.routing.router import Route, Router
from cfr_ray.settings import RouterSettings

_PAPER = RouterSettings(kind="ridge", reject_rate=0)


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    choose: Callable[[int, str], list[Route]]
    """From a stage and a domain to a route for each of its test rows."""
    seconds: float = 0.0
    size: int = 0
    staged: bool = True
    """False for a method that learns all domains at once, or none."""
    routes: bool = False


class Contenders:
    """Making one trains whatever is not yet trained."""

    def __init__(self, parts: Parts, tests: Mapping[str, TestSet], replay_rows: int) -> None:
        self._parts, self._tests, self._replay_rows = parts, tests, replay_rows
        self._names = list(tests)
        self._own = [parts.own_expert(domain) for domain in parts.domains]
        stored = {domain.name: parts.moments(domain) for domain in parts.domains}
        self._moments = {name: load_moments(files) for name, files in stored.items()}
        self._moments_size = sum(map(size_of, stored.values()))
        self._sequential = parts.in_turn("in turn", self._own[0], 0)
        self._replay = parts.in_turn("with replay", self._own[0], replay_rows)
        self._joint = parts.joint()

    @property
    def experts(self) -> dict[str, Weights]:
        """The domains' own by name, and the others by checksum."""
        others = [expert.weights for expert in (*self._sequential, *self._replay, self._joint)]
        own = {name: e.weights for name, e in zip(self._names, self._own, strict=True)}
        return own | {weights.checksum: weights for weights in others}

    def all(self, descriptions: list[str]) -> list[Contender]:
        buffer = self._parts.buffer_size(self._replay_rows)
        joint = self._joint
        return [
            self._solved("cfr-ray", "cfr-ray", self._parts.settings.router),
            self._solved("ridge", "CF-Router as in the paper", _PAPER),
            self._routed("oracle", "Oracle routing", lambda _, name: self._always(name, name)),
            self._cosine(),
            self._prompted(descriptions),
            self._tuned("sequential", "One LoRA, in turn", self._sequential, 0),
            self._tuned("replay", "One LoRA, in turn, with replay", self._replay, buffer),
            Contender(
                "joint",
                "One LoRA, jointly",
                lambda _, name: self._always(name, joint.weights.checksum),
                joint.seconds,
                joint.size,
                staged=False,
            ),
            Contender("base", "Plain backbone", lambda _, n: self._always(n, None), staged=False),
        ]

    def _solved(self, name: str, title: str, settings: RouterSettings) -> Contender:
        @cache
        def router(stage: int) -> Router:
            learned = self._names[: stage + 1]
            return Router.solve({each: self._moments[each].copy for each in learned}, settings)

        def choose(stage: int, domain: str) -> list[Route]:
            return router(stage).route(self._tests[domain].record.features)

        size = self._moments_size + size_of(router(len(self._names) - 1).dump())
        return self._routed(name, title, choose, size)

    def _cosine(self) -> Contender:
        means = np.stack([self._moments[name]["prompt"].mean for name in self._names], 1)
        prototypes = means / np.linalg.norm(means, axis=0)

        def choose(stage: int, domain: str) -> list[Route]:
            features = self._tests[domain].record.features["prompt"]
            return [_to(self._names[i]) for i in (features @ prototypes[:, : stage + 1]).argmax(1)]

        return self._routed("cosine", "Cosine prototypes", choose, prototypes.nbytes)

    def _prompted(self, descriptions: list[str]) -> Contender:
        picks = prompted_picks(self._parts, descriptions)

        def choose(stage: int, domain: str) -> list[Route]:
            rows = range(len(self._tests[domain].record.references))
            named = (picks[domain][stage, row] for row in rows)
            return [_to(None if index is None else self._names[index]) for index in named]

        return self._routed("prompted", "Prompted router", choose)

    def _routed(
        self, name: str, title: str, choose: Callable[[int, str], list[Route]], size: int = 0
    ) -> Contender:
        seconds, experts = sum(e.seconds for e in self._own), sum(e.size for e in self._own)
        return Contender(name, title, choose, seconds, experts + size, routes=True)

    def _tuned(self, name: str, title: str, experts: Sequence[Expert], kept: int) -> Contender:
        def choose(stage: int, domain: str) -> list[Route]:
            return self._always(domain, experts[stage].weights.checksum)

        return Contender(name, title, choose, experts[-1].seconds, experts[-1].size + kept)

    def _always(self, domain: str, expert: str | None) -> list[Route]:
        return [_to(expert)] * len(self._tests[domain].record.references)


def _to(expert: str | None) -> Route:
    return Route({expert: 1.0} if expert else {}, {}, 0.0)
