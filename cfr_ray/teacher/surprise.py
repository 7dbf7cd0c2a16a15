"""Page's sequential test (CUSUM) for a rise in how often the teacher disagrees."""

import math
from dataclasses import dataclass, field

_RECENT_ANSWERS, _MOST_LABELS, _LONGEST_LABEL = 1000, 10_000, 200


@dataclass
class Surprise:
    """The evidence that disagreement has risen, as a log-likelihood ratio that stays above 0.

    While nothing has changed, a score of `s` is reached at most about once in `exp(s)` checks.
    """

    score: float = 0.0
    since: float = 0.0
    """When the score last left 0, which is the likeliest time of the change."""

    def add(self, agreed: bool, usual: float, feared: float, time: float) -> None:
        """Count one check, whose chance of a disagreement is `usual`, or `feared` after a rise."""
        if not self.score:
            self.since = time
        ratio = (1 - feared) / (1 - usual) if agreed else feared / usual
        self.score = max(0.0, self.score + math.log(ratio))


@dataclass
class Novelty:
    """How often the teacher gives a label for the first time."""

    answers: int = 0
    first_given: dict[str, int] = field(default_factory=dict)
    """For each label, the number of the answer that first had it."""

    def add(self, label: str | None) -> float:
        """Count an answer. Return the recent share of new labels if this one is new, else 1."""
        self.answers += 1
        if label is None or len(self.first_given) >= _MOST_LABELS:
            return 1.0
        label = label[:_LONGEST_LABEL]
        if label in self.first_given:
            return 1.0
        self.first_given[label] = self.answers
        recent = sum(at > self.answers - _RECENT_ANSWERS for at in self.first_given.values())
        return recent / min(self.answers, _RECENT_ANSWERS)
