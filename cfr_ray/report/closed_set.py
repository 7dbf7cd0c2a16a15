"""How a domain with a closed set of answers does on its test rows."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from cfr_ray.evaluation.record import Outcome
from cfr_ray.heads.training_labels import key_of

_LIMITS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class Limit(NamedTuple):
    confidence: float
    answered: float
    """In percent, like `accuracy`."""
    accuracy: float


@dataclass
class ClosedSet:
    rows: list[tuple[Outcome, float]] = field(default_factory=list)
    """Each with its mark."""

    @property
    def by_answer(self) -> list[tuple[str, int, float]]:
        """Each reference with its rows and their accuracy, the worst first."""
        spellings, marks = dict[str, str](), dict[str, list[float]]()
        for outcome, mark in self.rows:
            name = spellings.setdefault(key_of(outcome.references[0]), outcome.references[0])
            marks.setdefault(name, []).append(mark)
        found = ((name, len(own), 100 * fmean(own)) for name, own in marks.items())
        return sorted(found, key=lambda each: (each[2], each[0]))

    @property
    def confusions(self) -> list[tuple[tuple[str, str | None], int]]:
        """The commonest pairs of reference and wrong answer. None is no expert's answer."""
        wrong = (outcome for outcome, mark in self.rows if mark < 1)
        pairs = Counter((o.references[0], o.answer if o.expert else None) for o in wrong)
        return pairs.most_common(10)

    @property
    def limits(self) -> list[Limit]:
        """If only answers of at least this confidence were given. Empty if none has one."""
        if all(outcome.confidence is None for outcome, _ in self.rows):
            return []
        kept = (
            (limit, [mark for outcome, mark in self.rows if (outcome.confidence or 0) >= limit])
            for limit in _LIMITS
        )
        count = len(self.rows)
        return [Limit(at, 100 * len(own) / count, 100 * fmean(own)) for at, own in kept if own]
