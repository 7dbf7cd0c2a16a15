"""What each value of `router.min_confidence` would answer, and get right."""

from collections.abc import Sequence
from statistics import fmean

from cfr_ray.evaluation.record import Outcome, marks
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.results import ConfidenceLimit

_LIMITS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def confidence_limits(outcomes: Sequence[Outcome], scorer: Scorer) -> list[ConfidenceLimit]:
    """Empty if no answer has a confidence. The limit that is in force makes no difference."""
    given = [each for outcome in outcomes if (each := outcome.withheld or outcome).expert]
    if all(each.confidence is None for each in given):
        return []
    marked = [*zip((each.confidence or 0 for each in given), marks(given, scorer), strict=True)]
    return [
        ConfidenceLimit(
            min_confidence=limit,
            answered=100 * len(sure) / len(outcomes),
            accuracy=100 * fmean(sure),
        )
        for limit in _LIMITS
        if (sure := [mark for confidence, mark in marked if confidence >= limit])
    ]
