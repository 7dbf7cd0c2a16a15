"""From the evidence for an answer to its chance of being right, by Platt scaling."""

import math
from typing import NamedTuple

import numpy as np

FEWEST_ROWS = 20
_PENALTY = 0.01


class Calibration(NamedTuple):
    slope: float
    intercept: float

    @classmethod
    def fit(cls, evidence: np.ndarray, marks: np.ndarray) -> "Calibration | None":
        """Fit it on held-out rows. Evidence of 0 means that the expert is undecided.

        Two extra rows say that an undecided expert is right half of the time. Without them, an
        expert that got every row right would be sure of everything.
        """
        from sklearn.linear_model import LogisticRegression  # It takes a second to import.

        if len(marks) < FEWEST_ROWS:
            return None
        rows = np.stack([np.append(evidence, [0, 0]), np.ones(len(marks) + 2)], 1)
        targets = np.append((marks * len(marks) + 1) / (len(marks) + 2), [0, 1])
        # A target between 0 and 1 is a right row and a wrong one, weighted by it.
        model = LogisticRegression(
            C=1 / _PENALTY, fit_intercept=False, solver="newton-cholesky", tol=1e-10
        )
        is_right = np.repeat([True, False], len(rows))
        model.fit(np.vstack([rows, rows]), is_right, np.append(targets, 1 - targets))
        (weights,) = model.coef_
        if weights[0] < 0:
            return cls(0.0, math.log(targets.mean() / (1 - targets.mean())))
        return cls(*weights.tolist())

    def chance(self, evidence: float) -> float:
        return (1 + math.tanh((self.slope * evidence + self.intercept) / 2)) / 2


def log_odds(log_chance: float) -> float:
    """The evidence for an answer that a language model gave this log-probability."""
    chance = min(max(math.exp(log_chance), 1e-4), 1 - 1e-4)
    return math.log(chance / (1 - chance))
