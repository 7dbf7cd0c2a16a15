"""Adding corrections to a head's moments, each with just the weight that fixes it."""

from collections.abc import Sequence

import numpy as np

from cfr_ray.data.labels import key_of
from cfr_ray.heads.head import Head
from cfr_ray.heads.moments import HeadMoments
from cfr_ray.routing.moments import Features

_SAFE_LEAD = 0.01


def with_corrections(
    old: HeadMoments, features: Features, answers: Sequence[str]
) -> tuple[HeadMoments, Head, np.ndarray]:
    """Return the new moments, their head, and how often each row counts in them.

    A row that stays wrong counts twice as often in the next round. Rows that contradict each other
    never all come right, so the first best round is kept.
    """

    def keys(answer: str) -> set[str]:
        return {*map(key_of, old.kind.labels_in(answer))}

    weights, most = np.ones(len(answers), np.int64), -1
    while most < len(answers) and weights.max() <= 2 * old.moments.count:
        moments = old + HeadMoments.of(old.kind, features, answers, weights)
        head = moments.solve()
        pairs = zip(head.predict(features), answers, strict=True)
        right = np.array([keys(p.answer) == keys(a) and p.lead >= _SAFE_LEAD for p, a in pairs])
        if right.sum() > most:
            best, most = (moments, head, weights), right.sum()
        weights = np.where(right, weights, 2 * weights)
    return best
