"""All that a solved router makes of a batch of rows, before it picks an expert for each."""

from dataclasses import dataclass

import numpy as np

from cfr_ray.routing.conversation import last_turn_alone, turn_flags, with_earlier_turn
from cfr_ray.routing.familiarity import UNRELATED, distances, familiarities
from cfr_ray.routing.instructions import selected
from cfr_ray.routing.kind import VIEWS, Arrays, RouterKind, in_view
from cfr_ray.routing.moments import Features, present


@dataclass(frozen=True)
class Judgement:
    """All are [rows, domains]."""

    scores: np.ndarray
    familiarity: np.ndarray
    typical: np.ndarray
    """Whether the row is nearer than half of the domain's own unseen rows."""
    text_distances: np.ndarray

    def at_best(self, values: np.ndarray) -> np.ndarray:
        best = self.scores.argmax(1)[:, None]
        return np.take_along_axis(np.broadcast_to(values, self.scores.shape), best, 1)[:, 0]

    def where(self, rows: np.ndarray, other: "Judgement") -> "Judgement":
        """These rows from `other`."""
        pairs = zip(vars(other).values(), vars(self).values(), strict=True)
        return Judgement(*(np.where(rows[:, None], theirs, own) for theirs, own in pairs))


@dataclass(frozen=True)
class Judge:
    kind: RouterKind
    arrays: Arrays
    domains: int

    def conversations(self, features: Features) -> tuple[Judgement, np.ndarray]:
        """Also return the rows that were judged by the turn that their last one leans on."""
        if self.kind.reads_prompt or features.keys().isdisjoint(("turn", "earlier")):
            judged = self.rows(features)
            return judged, np.zeros(len(judged.scores), bool)
        alone = self.rows(last_turn_alone(features))
        fragment, earlier_image, goes_with_earlier = turn_flags(features)
        may_lean = present(features.get("earlier", np.full((len(fragment), 1), np.nan)))
        familiar = alone.at_best(alone.familiarity) >= 0
        leans = may_lean & np.where(fragment, ~alone.at_best(alone.typical), ~familiar)
        if leans.any():
            features = with_earlier_turn(features, leans)
            alone = self.rows(last_turn_alone(features))
        sees = alone.at_best(self.arrays.get("image.domains", np.array(False)))
        about_image = sees & (alone.at_best(alone.text_distances) < UNRELATED)
        shown = earlier_image & (about_image | (leans & goes_with_earlier))
        return alone.where(shown, self.rows(features)) if shown.any() else alone, leans

    def rows(self, features: Features) -> Judgement:
        arrays, scoring = self.arrays, self.kind.score(self.arrays, features, self.domains)
        far, familiar, typical = {}, {}, {}
        for view in VIEWS:
            far[view] = in_view(distances, view, arrays, features, self.domains)
            costs = [scoring.view_costs[view]] if view in scoring.view_costs else []
            familiar[view] = in_view(
                familiarities, view, arrays, features, self.domains, far[view], *costs
            )
            typical[view] = far[view] <= self._by_domain(view, "typical")
        # Where both the row and the domain have images, they alone decide what is familiar.
        blind = np.isnan(far["image"])
        familiarity = np.nan_to_num(np.where(blind, familiar["text"], familiar["image"]))
        is_typical = np.where(blind, typical["text"], typical["image"] & ~(familiar["text"] < 0))
        scores = scoring.scores
        if not self.kind.reads_prompt:
            beyond = [far[view] > self._by_domain(view, "reach") for view in VIEWS]
            allowed = ~np.where(blind, *beyond)
            if "system" in features and "system.axes" in arrays:
                chosen = selected(arrays["system.axes"], features["system"])
                allowed = np.where(chosen.any(1, keepdims=True), chosen, allowed)
                familiarity = np.where(chosen, familiarity.clip(0), familiarity)
            scores = _narrowed(scores, allowed)
        return Judgement(scores, familiarity, is_typical, far["text"])

    def _by_domain(self, view: str, key: str) -> np.ndarray:
        values = np.full(self.domains, np.nan)
        if f"{view}.{key}" in self.arrays:
            values[self.arrays[f"{view}.domains"]] = self.arrays[f"{view}.{key}"]
        return values


def _narrowed(scores: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Share each row's score among its allowed domains, if that rules out some and not all."""
    kept = np.where(allowed, scores.clip(1e-300), 0)
    narrows = allowed.any(1, keepdims=True) & ~allowed.all(1, keepdims=True)
    return np.where(narrows, kept / kept.sum(1, keepdims=True).clip(1e-300), scores)
