"""One question on its way through the engine."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Mix
from cfr_ray.heads.calibration import log_odds
from cfr_ray.heads.head import Prediction
from cfr_ray.inference.constraint import ANY_OBJECT
from cfr_ray.inference.expert_set import AUTO, BASE, ExpertSet
from cfr_ray.inference.runner import Generation, Logprob, Sampling
from cfr_ray.routing.moments import stack
from cfr_ray.routing.router import Route

if TYPE_CHECKING:
    from cfr_ray.results import Answer, Via

_STRUCTURED_TOKENS = 1024
"""JSON is longer than the answers that `generate.max_tokens` is set for."""
_ALTERNATIVES = 5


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
    min_confidence: float | None = None
    """In place of its expert's `router.min_confidence`."""
    labels: list[tuple[str, float | None]] = field(default_factory=list)
    """If a head was asked: its labels with their probabilities, the best first."""
    _prediction: Prediction | None = None
    """The head's. Its lead is NaN if the answer was changed afterwards."""
    _is_settled: bool = False
    _past_its_head: bool = False

    @property
    def done(self) -> bool:
        if self.error or self.cancelled or (self.route_only and self.route):
            return True
        return self.generation is not None and self.generation.finish_reason is not None

    @property
    def may_change(self) -> bool:
        """Whether its text may yet be renamed or refused, so that none of it can be streamed."""
        assert self.route is not None
        renames = self.expert_set.readout_of(self.route.expert).renamed
        return not self.done and bool(renames or self._lowest_confidence(self.route))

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
        if (
            self.sampling.constraint == ANY_OBJECT
            and self.expert_set.readout_of(route.expert).schema
        ):
            self.sampling = replace(self.sampling, constraint=None)  # Its own schema says more.
        if not (self.route_only or self.expert == BASE or self.expert_set.needs_backbone(route)):
            self._answer_directly(route)
        self.route = route

    def answer(self) -> Answer:
        from cfr_ray.results import (  # The engine runs without pydantic.
            Alternative,
            Answer,
            FieldConfidence,
        )

        self._settle()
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
            alternatives=[
                Alternative(label=a, probability=p) for a, p in self.labels[:_ALTERNATIVES]
            ],
            fields={
                path: FieldConfidence(confidence=chance)
                for path, chance in self._fields(self.route).items()
            },
            finish_reason=made.finish_reason if made else None,
            warnings=[*self.warnings, *(made.warnings if made else ()), *self._doubts(self.route)],
        )

    def certainty(self) -> float | None:
        """Return the answer's confidence, even if it was held to the caller's own shape.

        Such an answer's figure is not calibrated. It only ranks answers, for whoever checks them.
        """
        assert self.route is not None
        return self._confidence(self.route, if_constrained=True)

    def _doubts(self, route: Route) -> list[str]:
        """Warnings that say why it has no answer, or none to be sure of."""
        doubts = [doubt] if (doubt := self.expert_set.doubt(route)) else []
        if route.lacks_image and route.expert is None:
            doubts.append(f"{route.candidate} needs an image, and got none.")
        if route.candidate is None and self.expert == AUTO and self.expert_set.router.by_name:
            doubts.append("Every domain answers only by name. Name one as the expert or model.")
        made = self.generation
        # A runner itself warns of an answer that reaches the end of the model's context.
        if made and made.finish_reason == "length" and not made.out_of_context:
            doubts.append(f"The answer was cut after {made.tokens:,} tokens. Raise max_tokens.")
        return doubts

    def _lowest_confidence(self, route: Route) -> float:
        if self.force or route.expert is None:
            return 0.0
        own = self.min_confidence
        return self.expert_set.min_confidence(route) if own is None else own

    def _settle(self) -> None:
        """Once an expert's answer is whole, give it its new name, or refuse it."""
        route, made = self.route, self.generation
        if self._is_settled or not (route and route.expert and made and made.finish_reason):
            return
        self._is_settled, text = True, made.text.strip()
        if not (self._prediction or self.sampling.is_constrained):
            shown = self.expert_set.readout_of(route.expert).shown(text)
            if shown != text:
                text, made.text, made.logprobs = shown, shown, []
        confidence, lowest = self._confidence(route), self._lowest_confidence(route)
        if text == OUT_OF_SCOPE:
            self._refuse(route)
        elif (confidence or 0) < lowest:
            sure = "has no confidence" if confidence is None else f"is {confidence:.1%} sure"
            self.warnings += self._doubts(route)
            self.warnings.append(f"{route.expert} {sure}, and min_confidence is {lowest:g}.")
            self._refuse(route)

    def _refuse(self, route: Route) -> None:
        self._prediction, self._past_its_head = None, False
        self.route = replace(route, shares={}, refused=True)
        self._answer_directly(self.route)

    def _answer_directly(self, route: Route) -> None:
        """Its words count as tokens."""
        sampling, whole = self.sampling, self.expert_set.refusal(route)
        if route.expert:
            whole = self._ask_head(route)
        if whole == OUT_OF_SCOPE:
            text, reason = whole, "stop"
        elif sampling.is_constrained:
            if (fitting := self._in_shape(route, whole)) is None:
                return
            text, reason = fitting, "stop"
        else:
            stops = (whole.find(stop) for stop in sampling.stop if stop in whole)
            stopped = whole[: min(stops, default=None)]
            text = " ".join(stopped.split(" ")[: sampling.max_tokens])
            reason = "stop" if text == stopped else "length"
            if text != whole:
                self._drop_confidence()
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
                rivals = (Logprob(a.encode(), math.log(p)) for a, p in self.labels if p)
                top = tuple(islice(rivals, sampling.logprobs))
                made.logprobs = [Logprob(text.encode(), math.log(chance), top)]
            else:
                self.warnings.append(f"{who} answered with no confidence, so it has no logprobs.")

    def _ask_head(self, route: Route) -> str:
        experts = self.expert_set
        self._prediction = found = experts.predict(route, stack([self.features]), force=self.force)
        if found.answer != OUT_OF_SCOPE:
            chance = self._routed(route, experts.confidence(route, found.lead, found.top))
            self.labels = experts.readout_of(route.expert).ranked(found, chance)
        return found.answer

    def _drop_confidence(self) -> None:
        self._prediction = self._prediction and self._prediction._replace(lead=math.nan)

    def _in_shape(self, route: Route, answer: str) -> str | None:
        """The best label in the required shape. None if the answer has to be generated."""
        constraint = None if self.sampling.must_call else self.sampling.constraint
        if route.expert is None:
            self.refusal = answer
            return ""
        labels = [*dict.fromkeys([answer, *(label for label, _ in self.labels)])]
        if fitting := constraint and constraint.first_fitting(labels):
            rank, text = fitting
            if rank:
                self._drop_confidence()
                self.warnings.append(f"The head's best answer, {answer!r}, is not allowed.")
            return text
        self._past_its_head, self._prediction = True, None
        who = "its LoRA" if self.expert_set.beside_head(route) else "the plain backbone"
        self.warnings.append(
            f"The head of {route.expert} says {answer!r}, which lacks the required shape, so "
            f"{who} answered."
        )
        return None

    def _via(self, route: Route) -> Via:
        if self._past_its_head:
            return "lora" if self.mix else "base"
        return "base" if self.expert == BASE else self.expert_set.via(route)

    def _confidence(self, route: Route, *, if_constrained: bool = False) -> float | None:
        if not (made := self.generation) or made.finish_reason in (None, "length"):
            return None
        if found := self._prediction:
            return self._routed(route, self.expert_set.confidence(route, found.lead, found.top))
        if (self.sampling.is_constrained and not if_constrained) or len(made.mix) > 1:
            return None  # Calibration excluded constrained answers and blends.
        return self._routed(route, self.expert_set.confidence(route, log_odds(made.log_chance)))

    def _fields(self, route: Route) -> dict[str, float | None]:
        if not (made := self.generation) or not made.fields:
            return {}
        if len(made.mix) > 1:
            return dict.fromkeys(made.fields)
        certainty = route.certainty if self.expert == AUTO else 1.0
        return self.expert_set.field_confidences(route, made.fields, certainty)

    def _routed(self, route: Route, chance: float | None) -> float | None:
        """The chance, less the router's doubt about its choice of expert."""
        return chance * route.certainty if chance and self.expert == AUTO else chance
