"""One question on its way through the engine."""

from dataclasses import dataclass, field

import numpy as np

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.heads.calibration import log_odds
from cfr_ray.inference.expert_set import AUTO, BASE, ExpertSet
from cfr_ray.inference.runner import Generation, Sampling
from cfr_ray.results import Answer
from cfr_ray.routing.moments import stack
from cfr_ray.routing.router import Route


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
    _lead: float | None = None

    @property
    def done(self) -> bool:
        if self.error or self.cancelled or (self.route_only and self.route):
            return True
        return self.generation is not None and self.generation.finish_reason is not None

    def answer_without_backbone(self) -> None:
        """If its route leads to a head or to the fallback. Their words count as tokens."""
        assert self.route is not None
        if self.route_only or self.expert == BASE or self.expert_set.needs_backbone(self.route):
            return
        text, self._lead = self.expert_set.direct(self.route, stack([self.features]))
        text = text[: min((text.find(s) for s in self.sampling.stop if s in text), default=None)]
        words = text.split(" ")[: self.sampling.max_tokens]
        row = self.row
        if isinstance(row, Sample):
            row = Encoded({}, length=max(1, sum(len(turn.text.split()) for turn in row.turns)))
        reason = "stop" if " ".join(words) == text else "length"
        self.generation = Generation(row, (), self.sampling, " ".join(words), len(words), reason)

    def answer(self) -> Answer:
        assert self.route is not None
        return Answer(
            answer=self.generation.text.strip() if self.generation else None,
            expert=self.route.expert,
            scores=self.route.scores,
            familiarity=self.route.familiarity,
            release=self.expert_set.release,
            via="base" if self.expert == BASE else self.expert_set.via(self.route),
            confidence=self._confidence(self.route),
        )

    def _confidence(self, route: Route) -> float | None:
        if not (made := self.generation) or made.finish_reason is None:
            return None
        evidence = log_odds(made.log_chance) if self._lead is None else self._lead
        chance = self.expert_set.answering_of(route.expert).confidence(evidence)
        if chance is None or len(made.mix) > 1:
            return None
        return chance * route.certainty if self.expert == AUTO else chance
