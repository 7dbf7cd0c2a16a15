"""From checked answers to the lowest confidence limit at which an agreement is assured."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import gammaincinv

_MOST_BANDS, _FEWEST_CHECKS_A_BAND = 25, 20


class Limit(NamedTuple):
    """A confidence limit, with the agreement of the answers that reach it and its lower bound."""

    confidence: float
    agreement: float
    bound: float


@dataclass(frozen=True, eq=False)
class Bands:
    """Checked answers in bands of confidence of about equal size, the least sure first."""

    edges: np.ndarray
    """The lowest confidence of each band."""
    checks: np.ndarray
    disagreements: np.ndarray

    @classmethod
    def of(cls, confidences: np.ndarray, agreed: np.ndarray) -> "Bands":
        """Sort at least one check into bands. Equal confidences share a band."""
        count = np.clip(len(confidences) // _FEWEST_CHECKS_A_BAND, 1, _MOST_BANDS)
        starts = np.arange(count) * len(confidences) // count
        edges = np.unique(np.sort(confidences)[starts])
        band = edges.searchsorted(confidences, "right") - 1
        return cls(edges, np.bincount(band), np.bincount(band, ~agreed))

    def disagreement(self, confidence: float) -> float:
        """Return how often the teacher disagreed with answers of about this confidence."""
        band = max(0, int(self.edges.searchsorted(confidence, "right")) - 1)
        return float((self.disagreements[band] + 0.5) / (self.checks[band] + 1))

    def lowest_limit(self, traffic: np.ndarray, promised: float, level: float) -> Limit | None:
        """Return the lowest limit whose one-sided bound at `level` reaches `promised`.

        `traffic` has the confidences of recent requests, checked or not.
        Sure answers are seldom checked, so each band is weighted by its share of the traffic.
        The bound is Fay and Feuer's (1997) for such a weighted rate. It allows for one more
        disagreement than was seen, in the band whose checks weigh most.
        """
        band = self.edges.searchsorted(traffic, "right") - 1
        requests = np.bincount(band[band >= 0], minlength=len(self.edges))
        for lowest in np.flatnonzero(requests):
            weights = requests[lowest:] / requests[lowest:].sum() / self.checks[lowest:]
            rate = weights @ self.disagreements[lowest:]
            mean = rate + weights.max()
            variance = weights**2 @ self.disagreements[lowest:] + weights.max() ** 2
            highest_rate = gammaincinv(mean**2 / variance, level) * variance / mean
            if 1 - highest_rate >= promised:
                return Limit(float(self.edges[lowest]), float(1 - rate), float(1 - highest_rate))
        return None
