"""A release as the engine needs it: who answers each row, and within which limits."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from cfr_ray.data.weights import Mix, Weights
from cfr_ray.errors import NotFoundError
from cfr_ray.heads.calibration import sigmoid
from cfr_ray.heads.head import Prediction
from cfr_ray.heads.readout import Readout
from cfr_ray.inference.lineage import Lineage
from cfr_ray.routing.conversation import with_earlier_turn
from cfr_ray.routing.moments import Features
from cfr_ray.routing.router import Route, Router

if TYPE_CHECKING:
    from cfr_ray.results import Via

AUTO, BASE = "auto", "base"
NEEDS_IMAGE = "I need an image to answer that."
_PLAIN = Readout()
_LOWEST_LIMIT, _LIMIT_WITHOUT_EXPERT = 128, 512
_STEEPNESS = 6
"""How fast the chance that a row is a domain's own falls, to a half at the domain's limit."""


def token_limit(longest_answer: int | None) -> int:
    """The default `max_tokens` of an expert, from the tokens of its longest training answer."""
    return max(_LOWEST_LIMIT, 2 * longest_answer) if longest_answer else _LIMIT_WITHOUT_EXPERT


@dataclass(frozen=True)
class ExpertSet:
    """One release's experts and router. A request keeps its own, so it never mixes two releases."""

    release: int
    router: Router
    experts: Mapping[str, Weights]
    max_tokens: int | None
    """`generate.max_tokens`. Without it, each expert has a limit of its own."""
    readout: Mapping[str, Readout] = field(default_factory=dict)
    fallback: str | None = None
    """The reply to what is turned away. Without one, the plain backbone answers."""
    classifies: bool = False
    spare_loras: tuple[str, ...] = ()
    """The domains that answer by their head, and have a LoRA too."""
    merged_into: Mapping[str, str] = field(default_factory=dict)
    """The other names by which a request may ask for an expert."""
    longest_answers: Mapping[str, int] = field(default_factory=dict)
    """By domain, the tokens of its longest training answer."""
    need_images: Collection[str] = ()
    """The domains in which every training row had an image."""
    min_confidences: Mapping[str, float] = field(default_factory=dict)
    """By domain."""
    lineages: Mapping[str, Lineage] = field(default_factory=dict)
    """By domain."""

    def knows(self, expert: str) -> bool:
        return expert in (AUTO, BASE, *self.experts, *self.merged_into)

    def require(self, expert: str) -> None:
        if not self.knows(expert):
            known = ", ".join((AUTO, BASE, *self.experts))
            raise NotFoundError(f"No expert is named {expert!r:.120}. Choose from: {known}.")

    def route(self, features: Features, expert: str = AUTO, *, force: bool = False) -> list[Route]:
        """Decide who answers each row. With `force`, no row is turned away."""
        if expert == BASE:
            return [
                Route({}, each.scores, each.familiarity) for each in self.router.route(features)
            ]
        named = None if expert == AUTO else self.merged_into.get(expert, expert)
        return [self.checked(each, force=force) for each in self.router.route(features, named)]

    def route_as_for(self, domain: str, features: Features) -> list[Route]:
        """Route a domain's own rows as its users send them: named if it is `by_name`."""
        return self.route(features, domain if domain in self.router.by_name else AUTO)

    def checked(self, route: Route, *, force: bool = False) -> Route:
        """The router's choice, unless that expert could only guess."""
        name = route.candidate
        route = replace(route, lacks_image=route.lacks_image and name in self.need_images)
        if force and name:
            return replace(route, shares=route.shares or {name: 1.0}, refused=False)
        if route.lacks_image or (route.familiarity < 0 and self.gives_labels(name)):
            return replace(route, shares={})
        return route

    def readout_of(self, expert: str | None) -> Readout:
        return self.readout.get(expert or "", _PLAIN)

    def gives_labels(self, expert: str | None) -> bool:
        """Whether it is a head or has a closed set, and so has a label for any question."""
        return bool(self.readout_of(expert).labels)

    def limit(self, route: Route) -> int:
        """The most tokens that its answer may have, unless a request says otherwise."""
        own = (token_limit(self.longest_answers.get(name)) for name in route.shares)
        return self.max_tokens or max(own, default=token_limit(None))

    def via(self, route: Route) -> Via:
        if route.expert is None:
            return "base" if self.needs_backbone(route) else "fallback"
        return "head" if self.classifies or self.readout_of(route.expert).head else "lora"

    def needs_backbone(self, route: Route) -> bool:
        if route.expert is None:
            return not (self.fallback or route.lacks_image or route.refused)
        return not self.readout_of(route.expert).head

    def predict(self, route: Route, row: Features, *, force: bool = False) -> Prediction:
        """Answer one row by its expert's head."""
        head = self.readout_of(route.expert).head
        assert head is not None
        return head.predict(with_earlier_turn(row, np.array([route.leans])), force=force)[0]

    def refusal(self, route: Route) -> str:
        return NEEDS_IMAGE if route.lacks_image else self.router.settings.fallback

    def min_confidence(self, route: Route) -> float:
        return self.min_confidences.get(route.expert or "", 0.0)

    def doubt(self, route: Route) -> str | None:
        """Why the expert's confidence does not hold for this row, if it does not."""
        if (name := route.expert) is None:
            return None
        if route.lacks_image:
            return f"{name} needs an image, and got none."
        if route.familiarity < 0:
            return f"This is unlike anything that {name} was taught."
        if route.other_question:
            return f"{name} was taught other questions about such images, and may not answer this."
        if route.leans and self.gives_labels(name):
            return f"{name} gave its answer to the earlier question, and may not answer this one."
        return None

    def confidence(self, route: Route, evidence: float, top: float = 0.0) -> float | None:
        """The chance that the expert is right, given that no other expert fits the row better.

        It is at most the chance that the row belongs to the domain at all.
        """
        return self._capped(route, self.readout_of(route.expert).confidence(evidence, top))

    def field_confidences(
        self, route: Route, evidence: Mapping[str, float], certainty: float
    ) -> dict[str, float | None]:
        """The same for each leaf of a JSON answer, times the `certainty` of the expert's choice."""
        fitted = self.readout_of(route.expert).label_calibration
        chances = (
            self._capped(route, fitted.chance(each) if fitted else None)
            for each in evidence.values()
        )
        return {
            path: chance and chance * certainty
            for path, chance in zip(evidence, chances, strict=True)
        }

    def _capped(self, route: Route, chance: float | None) -> float | None:
        if chance is None or self.doubt(route):
            return None
        return min(chance, sigmoid(_STEEPNESS * (1 - route.remoteness)))

    def beside_head(self, route: Route) -> Mix:
        """What generates where a head's answer will not do: its domain's LoRA, if it has one."""
        return ((self.experts[route.expert], 1.0),) if route.expert in self.spare_loras else ()

    def mix(self, route: Route) -> Mix:
        """A head cannot be blended, so its share goes to the other expert."""
        shares = {n: share for n, share in route.shares.items() if not self.readout_of(n).head}
        return tuple(
            (
                self.readout_of(name).holding(self.experts[name]),
                share if len(shares) == len(route.shares) else 1.0,
            )
            for name, share in shares.items()
        )
