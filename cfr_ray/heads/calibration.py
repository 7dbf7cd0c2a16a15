"""From the evidence for an answer to its chance of being right, by Platt scaling."""

import math
from typing import NamedTuple

import numpy as np

FEWEST_ROWS = 20
_ROUNDS, _PENALTY = 30, 0.01


class Calibration(NamedTuple):
    slope: float
    intercept: float

    @classmethod
    def fit(cls, evidence: np.ndarray, marks: np.ndarray) -> "Calibration | None":
        """On rows that the expert has not seen. Evidence of 0 means that it is torn.

        Two made-up rows say that a torn expert is right half of the time. Without them, one that
        got every row right would be sure of everything.
        """
        if len(marks) < FEWEST_ROWS:
            return None
        rows = np.stack([np.append(evidence, [0, 0]), np.ones(len(marks) + 2)], 1)
        targets = np.append((marks * len(marks) + 1) / (len(marks) + 2), [0, 1])
        weights = np.zeros(2)
        for _ in range(_ROUNDS):  # Newton's method.
            chances = (1 + np.tanh(rows @ weights / 2)) / 2
            curvature = (rows.T * chances * (1 - chances)) @ rows + _PENALTY * np.eye(2)
            weights -= np.linalg.solve(curvature, rows.T @ (chances - targets) + _PENALTY * weights)
        if weights[0] < 0:
            return cls(0.0, math.log(targets.mean() / (1 - targets.mean())))
        return cls(*weights.tolist())

    def chance(self, evidence: float) -> float:
        return (1 + math.tanh((self.slope * evidence + self.intercept) / 2)) / 2


def log_odds(log_chance: float) -> float:
    """The evidence for an answer that a language model gave this log-probability."""
    chance = min(max(math.exp(log_chance), 1e-4), 1 - 1e-4)
    return math.log(chance / (1 - chance))
