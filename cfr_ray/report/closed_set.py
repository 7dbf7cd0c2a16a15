"""How a domain with a closed set of answers does on its test rows."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from cfr_ray.data.labels import key_of
from cfr_ray.evaluation.limits import confidence_limits
from cfr_ray.evaluation.record import Outcome
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.results import ConfidenceLimit


@dataclass
class ClosedSet:
    scorer: Scorer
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
    def limits(self) -> list[ConfidenceLimit]:
        return confidence_limits([outcome for outcome, _ in self.rows], self.scorer)
