"""One question on its way through the engine."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Mix
from cfr_ray.heads.calibration import log_odds
from cfr_ray.inference.expert_set import AUTO, BASE, ExpertSet
from cfr_ray.inference.runner import Generation, Logprob, Sampling
from cfr_ray.routing.moments import stack
from cfr_ray.routing.router import Route

if TYPE_CHECKING:
    from cfr_ray.results import Answer, Via

_STRUCTURED_TOKENS = 1024
"""JSON is longer than the answers that `generate.max_tokens` is set for."""


@dataclass(eq=False)
class Request:
    row: Sample | Encoded
    expert_set: ExpertSet
    expert: str = AUTO
    sampling: Sampling = Sampling()
    route_only: bool = False
    route: Route | None = None
    """Filled in by the engine, unless the caller has routed the row already."""
    features: dict[str, np.ndarray] = field(default_factory=dict)
    routing_seconds: float = 0.0
    generation: Generation | None = None
    error: Exception | None = None
    cancelled: bool = False
    """May be set from another thread."""
    warnings: list[str] = field(default_factory=list)
    refusal: str | None = None
    """The fallback, where the answer had to have a shape that the fallback lacks."""
    force: bool = False
    """Let the expert answer, even if the question is unfamiliar or lacks its image."""
    _lead: float | None = None
    _past_its_head: bool = False

    @property
    def done(self) -> bool:
        if self.error or self.cancelled or (self.route_only and self.route):
            return True
        return self.generation is not None and self.generation.finish_reason is not None

    @property
    def mix(self) -> Mix:
        assert self.route is not None
        if self._past_its_head:
            return self.expert_set.beside_head(self.route)
        return self.expert_set.mix(self.route)

    @property
    def final_sampling(self) -> Sampling:
        """Its sampling, with a length limit."""
        assert self.route is not None
        usual = self.expert_set.limit(self.route)
        usual = max(usual, _STRUCTURED_TOKENS) if self.sampling.is_constrained else usual
        return replace(self.sampling, max_tokens=self.sampling.max_tokens or usual)

    def take(self, route: Route) -> None:
        """Set its route, and answer it if that leads to a head or to the fallback."""
        if not (self.route_only or self.expert == BASE or self.expert_set.needs_backbone(route)):
            self._answer_directly(route)
        self.route = route

    def answer(self) -> Answer:
        from cfr_ray.results import Answer  # The engine itself runs without pydantic.

        assert self.route is not None
        made = self.generation
        return Answer(
            answer=self.refusal or (made.text.strip() if made else None),
            expert=self.route.expert,
            scores=self.route.scores,
            familiarity=self.route.familiarity,
            release=self.expert_set.release,
            via=self._via(self.route),
            confidence=self._confidence(self.route),
            finish_reason=made.finish_reason if made else None,
            warnings=[*self.warnings, *(made.warnings if made else ()), *self._doubts(self.route)],
        )

    def _doubts(self, route: Route) -> list[str]:
        """Warnings that say why it has no answer, or none to be sure of."""
        doubts = [doubt] if (doubt := self.expert_set.doubt(route)) else []
        if route.lacks_image and route.expert is None:
            doubts.append(f"{route.candidate} needs an image, and got none.")
        made = self.generation
        # A runner itself warns of an answer that reaches the end of the model's context.
        if made and made.finish_reason == "length" and not made.out_of_context:
            doubts.append(f"The answer was cut after {made.tokens:,} tokens. Raise max_tokens.")
        return doubts

    def _answer_directly(self, route: Route) -> None:
        """Its words count as tokens."""
        sampling = self.sampling
        labels, lead = self.expert_set.direct(route, stack([self.features]))
        if sampling.is_constrained:
            text, reason = self._in_shape(route, labels, lead), "stop"
            if text is None:
                return
        else:
            stops = (labels[0].find(stop) for stop in sampling.stop if stop in labels[0])
            whole = labels[0][: min(stops, default=None)]
            self._lead = lead if whole == labels[0] else math.nan
            text = " ".join(whole.split(" ")[: sampling.max_tokens])
            reason = "stop" if text == whole else "length"
        row = self.row
        if isinstance(row, Sample):
            row = Encoded({}, length=max(1, sum(len(turn.text.split()) for turn in row.turns)))
        made = self.generation = Generation(row, (), sampling, text, text.count(" ") + 1, reason)
        who = "A head" if route.expert else "The fallback"
        if sampling.tools and not self.refusal:
            self.warnings.append(f"{who} answered, so the tools were left out.")
        if sampling.logit_bias:
            self.warnings.append(f"{who} answered, so logit_bias had no effect.")
        if sampling.logprobs is not None:
            if chance := self._confidence(route):
                whole_answer = Logprob(text.encode(), math.log(chance))
                made.logprobs = [whole_answer._replace(top=(whole_answer,)[: sampling.logprobs])]
            else:
                self.warnings.append(f"{who} answered with no confidence, so it has no logprobs.")

    def _in_shape(self, route: Route, labels: list[str], lead: float) -> str | None:
        """The best label in the required shape. None if the answer has to be generated."""
        constraint = None if self.sampling.must_call else self.sampling.constraint
        if route.expert is None:
            self.refusal = labels[0]
            return ""
        if fitting := constraint and constraint.first_fitting(labels):
            rank, text = fitting
            self._lead = math.nan if rank else lead
            if rank:
                self.warnings.append(f"The head's best answer, {labels[0]!r}, is not allowed.")
            return text
        self._past_its_head = True
        who = "its LoRA" if self.expert_set.beside_head(route) else "the plain backbone"
        self.warnings.append(
            f"The head of {route.expert} says {labels[0]!r}, which lacks the required shape, so "
            f"{who} answered."
        )
        return None

    def _via(self, route: Route) -> Via:
        if self._past_its_head:
            return "lora" if self.mix else "base"
        return "base" if self.expert == BASE else self.expert_set.via(route)

    def _confidence(self, route: Route) -> float | None:
        if not (made := self.generation) or made.finish_reason in (None, "length"):
            return None
        if self._lead is None and self.sampling.is_constrained:
            return None  # Calibration excluded constrained answers.
        evidence = log_odds(made.log_chance) if self._lead is None else self._lead
        chance = self.expert_set.confidence(route, evidence)
        if chance is None or len(made.mix) > 1:
            return None
        return chance * route.certainty if self.expert == AUTO else chance
