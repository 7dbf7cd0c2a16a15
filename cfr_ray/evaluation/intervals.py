"""95% intervals for a method's figures, by resampling each domain's test rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from cfr_ray.evaluation.metrics import continual_metrics
from cfr_ray.results import Interval

_RESAMPLES = 1000
Marks = Mapping[str, np.ndarray]
"""Per domain, each test row's score at one stage."""


def intervals(stages: Sequence[tuple[str | None, Marks]]) -> dict[str, dict[str, Interval]]:
    """Return the final `accuracy` of each domain, and the `metrics` that are defined.

    A resample holds for every stage, so a domain that never changes has a BWT of exactly 0.
    """
    chance, final = np.random.default_rng(0), stages[-1][1]

    def figures(rows: Mapping[str, np.ndarray]) -> dict[str, dict[str, float | None]]:
        means = [
            (learned, {name: 100 * float(row[rows[name]].mean()) for name, row in marks.items()})
            for learned, marks in stages
        ]
        return {"accuracy": dict(means[-1][1]), "metrics": continual_metrics(means)}

    found = figures({name: np.arange(len(row)) for name, row in final.items()})
    resampled = [
        figures({name: chance.integers(len(row), size=len(row)) for name, row in final.items()})
        for _ in range(_RESAMPLES)
    ]
    return {
        part: {
            key: _around(value, np.array([each[part][key] for each in resampled]))
            for key, value in values.items()
            if value is not None
        }
        for part, values in found.items()
    }


def _around(value: float, resampled: np.ndarray) -> Interval:
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Interval(value=value, low=low, high=high)
