"""How well each row of a batch fits each domain, before the router picks an expert."""

from dataclasses import dataclass

import numpy as np

from cfr_ray.routing.conversation import LAST_TURN, last_turn_alone, last_turns, with_earlier_turn
from cfr_ray.routing.familiarity import REWORDED, UNRELATED, distances, familiarities
from cfr_ray.routing.instructions import selected
from cfr_ray.routing.kind import VIEWS, Arrays, RouterKind, in_view, row_count
from cfr_ray.routing.moments import Features, present


@dataclass(frozen=True)
class Judgement:
    """Every array is [rows, domains]."""

    scores: np.ndarray
    familiarity: np.ndarray
    typical: np.ndarray
    """Whether the row is nearer than half of the domain's own validation rows."""
    remoteness: np.ndarray
    """How far the row lies from the domain: 0 at its typical distance, and 1 at its limit."""
    text_distances: np.ndarray
    other_question: np.ndarray
    """Whether the question beside the image differs from those that the domain was taught."""
    selected: np.ndarray
    """Whether its system prompt or its earlier turn ties the row to the domain, familiar or not."""

    def where(self, rows: np.ndarray, other: "Judgement") -> "Judgement":
        """A copy that takes these rows from `other`."""
        pairs = zip(vars(other).values(), vars(self).values(), strict=True)
        return Judgement(*(np.where(rows[:, None], theirs, own) for theirs, own in pairs))


@dataclass(frozen=True)
class Judge:
    kind: RouterKind
    arrays: Arrays
    domains: int

    @property
    def by_name(self) -> np.ndarray:
        """A mask of the domains that take a row only if they are named."""
        return self.arrays.get("by_name", np.zeros(self.domains, bool))

    def conversations(
        self, features: Features, named: int | None = None
    ) -> tuple[Judgement, np.ndarray]:
        """Judge each conversation by its last turn or, for a follow-up, by the turn before.

        Also return which rows are follow-ups. `named` is the domain that the caller asked for.
        """
        if self.kind.reads_prompt or features.keys().isdisjoint((LAST_TURN, "earlier")):
            judged = self.rows(features)
            return judged, np.zeros(len(judged.scores), bool)

        def in_its_domain(values: np.ndarray) -> np.ndarray:
            domains = alone.scores.argmax(1) if named is None else named
            return np.broadcast_to(values, alone.scores.shape)[np.arange(len(fragment)), domains]

        alone = self.rows(last_turn_alone(features))
        fragment, earlier_image, goes_with_earlier = last_turns(features)
        may_follow = present(features.get("earlier", np.full((len(fragment), 1), np.nan)))
        familiar = in_its_domain((alone.familiarity >= 0) | alone.selected)
        follows = may_follow & np.where(fragment, ~in_its_domain(alone.typical), ~familiar)
        if follows.any():
            features = with_earlier_turn(features, follows)
            alone = self.rows(last_turn_alone(features), follows)
        sees = in_its_domain(self.arrays.get("image.domains", np.array(False)))
        about_image = sees & (in_its_domain(alone.text_distances) < UNRELATED)
        shown = earlier_image & (about_image | (follows & goes_with_earlier))
        return alone.where(shown, self.rows(features, follows)) if shown.any() else alone, follows

    def rows(self, features: Features, follows: np.ndarray | None = None) -> Judgement:
        arrays, scoring = self.arrays, self.kind.score(self.arrays, features, self.domains)
        follows = np.zeros(row_count(features), bool) if follows is None else follows
        far, familiar, typical, remote = {}, {}, {}, {}
        for view in VIEWS:
            far[view] = in_view(distances, view, arrays, features, self.domains)
            costs = [scoring.view_costs[view]] if view in scoring.view_costs else []
            familiar[view] = in_view(
                familiarities, view, arrays, features, self.domains, far[view], *costs
            )
            typical[view] = far[view] <= self._by_domain(view, "typical")
            remote[view] = self._remoteness(view, far[view])
        text_only = np.isnan(far["image"])
        other_question, relatedness = self._questions(features, far["text"], follows)
        beside_image = np.where(relatedness < 0, relatedness, familiar["image"])
        familiarity = np.nan_to_num(np.where(text_only, familiar["text"], beside_image))
        is_typical = np.where(
            text_only, typical["text"], typical["image"] & ~(familiar["text"] < 0)
        )
        remoteness = np.nan_to_num(np.where(text_only, remote["text"], remote["image"]))
        scores, by_system = self._without_by_name(scoring.scores), np.zeros(familiarity.shape, bool)
        if not self.kind.reads_prompt:
            beyond = [far[view] > self._by_domain(view, "reach") for view in VIEWS]
            allowed = ~np.where(text_only, *beyond)
            if "system" in features and "system.axes" in arrays:
                by_system = selected(arrays["system.axes"], features["system"])
                chosen = by_system & ~self.by_name
                allowed = np.where(chosen.any(1, keepdims=True), chosen, allowed)
            scores = np.where(self.by_name, -np.inf, _narrowed(scores, allowed & ~self.by_name))
        tied = by_system | (follows[:, None] & (familiar["image"] >= 0))
        other_question &= ~text_only
        return Judgement(
            scores, familiarity, is_typical, remoteness, far["text"], other_question, tied
        )

    def _without_by_name(self, scores: np.ndarray) -> np.ndarray:
        """Where the scores are chances, the other domains share those of the `by_name` ones."""
        if not self.by_name.any():
            return scores
        if (scores >= 0).all() and np.allclose(scores.sum(1), 1):
            scores = _narrowed(scores, np.broadcast_to(~self.by_name, scores.shape))
        return np.where(self.by_name, -np.inf, scores)

    def _remoteness(self, view: str, distances: np.ndarray) -> np.ndarray:
        typical, limits = self._by_domain(view, "typical"), self._by_domain(view, "limits")
        if f"{view}.reach" in self.arrays:  # Under `reject_rate=0`, there is no limit to go by.
            limits = np.where(np.isinf(limits), UNRELATED, limits)
        return np.asarray((distances - typical) / (limits - typical).clip(1e-3))

    def _questions(
        self, features: Features, text_distances: np.ndarray, follows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Judge the question beside an image.

        Return whether it differs from the taught ones and, if so, how related its topic is to
        them. Below 0 is unrelated, and NaN is not judged.
        """
        limits = self._by_domain("text", "limits")
        if "text.reach" not in self.arrays:  # The backbone's view cannot tell what is a rewording.
            return text_distances > limits, np.full(text_distances.shape, np.nan)
        # A limit that was not measured on varied questions would let in any that sounds alike.
        is_measured = (limits > REWORDED) & np.isinf(self._by_domain("text", "reach"))
        is_off = np.isinf(limits)
        taught = np.where(is_measured | is_off, limits, self._by_domain("text", "typical"))
        topics = {"text": features.get("topic", np.full_like(features["text"], np.nan))}
        topic_distances = in_view(distances, "text", self.arrays, topics, self.domains)
        # A follow-up's `text` is by now the earlier turn's, while its `topic` is its own.
        differs = (text_distances > taught) | (follows[:, None] & ~is_off)
        differs &= ~np.isnan(topic_distances)  # A general request has no topic.
        return differs, np.where(differs, UNRELATED - topic_distances, np.nan)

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
