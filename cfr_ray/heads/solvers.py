"""A head's weights, from the moments of its rows and each label's count and sum."""

from dataclasses import dataclass

import numpy as np

from cfr_ray.routing.moments import Moments

_COSINE_WEIGHT = 0.05


def ridge(
    moments: Moments, counts: np.ndarray, sums: np.ndarray, penalty: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Regress each label's indicator on the rows. Return weights [width, labels] and biases."""
    scatter = moments.gram - np.outer(moments.total, moments.mean)
    weights = _solve(scatter, penalty, sums.T - np.outer(moments.mean, counts))
    return weights, counts / moments.count - moments.mean @ weights


@dataclass(frozen=True, eq=False)
class WhitenedMeans:
    """Each label's mean, under the covariance of the rows around their own label's mean.

    It needs every row to have one label. Once it is solved, a head for any of the labels is cheap.
    """

    counts: np.ndarray
    means: np.ndarray
    """M, [labels, width]."""
    directions: np.ndarray
    """Σ⁻¹Mᵀ, [width, labels]."""

    @classmethod
    def of(
        cls, moments: Moments, counts: np.ndarray, sums: np.ndarray, penalty: np.ndarray
    ) -> "WhitenedMeans":
        means = sums / counts[:, None]
        within = moments.gram - sums.T @ means
        return cls(counts, means, moments.count * _solve(within, penalty, means.T))

    def weights(self, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights and biases of a head that knows only the labels of this mask.

        A score is that of `ridge`, plus a little of the row's projection on the label's whitened
        mean. Ridge alone seldom gives a rare label, and the projection alone gives it too often.
        """
        shares = self.counts[kept] / self.counts[kept].sum()
        centre = shares @ self.means[kept]
        directions = self.directions[:, kept] - (self.directions[:, kept] @ shares)[:, None]
        products = (self.means[kept] - centre) @ directions
        # By Woodbury's identity, this adds the covariance between the means back in.
        as_ridge = np.linalg.solve(
            np.eye(len(shares)) + shares[:, None] * products, np.diag(shares)
        )
        lengths = np.sqrt(np.diag(products).clip(1e-12))
        weights = directions @ (as_ridge + np.diag(_COSINE_WEIGHT / lengths))
        return weights, shares - centre @ weights


def _solve(scatter: np.ndarray, penalty: np.ndarray, right: np.ndarray) -> np.ndarray:
    """This overwrites `scatter`."""
    import scipy.linalg

    scatter[np.diag_indices_from(scatter)] += penalty
    # It is symmetric, and LAPACK takes the transpose's layout without a copy.
    factor = scipy.linalg.cho_factor(scatter.T, overwrite_a=True, check_finite=False)
    return np.asarray(scipy.linalg.cho_solve(factor, right, check_finite=False))
