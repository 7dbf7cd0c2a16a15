"""From the evidence for an answer to its chance of being right, by Platt scaling."""

import math
from typing import NamedTuple

import numpy as np

FEWEST_ROWS = 20
_PENALTY = 0.01


class Calibration(NamedTuple):
    slope: float
    intercept: float
    top_slope: float = 0.0
    """On a head's top score, which tells input that is like none of its labels."""

    @classmethod
    def fit(
        cls, evidence: np.ndarray, marks: np.ndarray, tops: np.ndarray | None = None
    ) -> "Calibration | None":
        """Fit it on held-out rows. Evidence of 0 means that the expert is undecided.

        Two extra rows say that an undecided expert is right half of the time. Without them, an
        expert that got every row right would be sure of everything.
        """
        from sklearn.linear_model import LogisticRegression  # It takes a second to import.

        if len(marks) < FEWEST_ROWS:
            return None
        columns = [np.append(evidence, [0, 0]), np.ones(len(marks) + 2)]
        columns += [] if tops is None else [np.append(tops, [tops.mean()] * 2)]
        rows = np.stack(columns, 1)
        targets = np.append((marks * len(marks) + 1) / (len(marks) + 2), [0, 1])
        # A target between 0 and 1 is a right row and a wrong one, weighted by it.
        model = LogisticRegression(
            C=1 / _PENALTY, fit_intercept=False, solver="newton-cholesky", tol=1e-10
        )
        is_right = np.repeat([True, False], len(rows))
        model.fit(np.vstack([rows, rows]), is_right, np.append(targets, 1 - targets))
        fitted = cls(*model.coef_[0].tolist())
        if tops is not None and min(fitted.slope, fitted.top_slope) < 0:
            return cls.fit(evidence, marks)
        if fitted.slope < 0:
            return cls(0.0, math.log(targets.mean() / (1 - targets.mean())))
        return fitted

    def chance(self, evidence: float, top: float = 0.0) -> float:
        return sigmoid(self.slope * evidence + self.top_slope * top + self.intercept)


def sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2


def log_odds(log_chance: float) -> float:
    """The evidence for an answer that a language model gave this log-probability."""
    chance = min(max(math.exp(log_chance), 1e-4), 1 - 1e-4)
    return math.log(chance / (1 - chance))
