"""How far a row lies from a domain, against how far the domain's own unseen rows lay.

The limit uses the domain's own moments alone. So the quantiles taken when it was learned stay
true, whatever is learned or forgotten later.
"""

from weakref import WeakKeyDictionary

import numpy as np

from cfr_ray.routing.ellipsoid import Ellipsoid
from cfr_ray.routing.kind import Arrays
from cfr_ray.routing.moments import Moments, present, variance_floor

TAILS = np.array([0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001])
"""The shares of unseen rows that lie beyond each stored quantile."""
_FOLDS = 5
_FEWEST_SUBJECTS = 20
_SHRINKAGE = 0.3
_CONTRAST = 0.9
_COST_WEIGHT = 8
_SHAPES = WeakKeyDictionary[Moments, tuple[Ellipsoid, float]]()
"""For a caller that solves many routers from the same moments."""


def distance_quantiles(moments: Moments, rows: np.ndarray, subjects: np.ndarray) -> np.ndarray:
    """Cross-validate on some of the rows behind `moments`. Empty if they are too few to tell.

    `subjects` hashes each row's image or prompt. Rows of one subject are left out together.
    """
    has_view = present(rows)
    rows = rows[has_view]
    distinct, subject = np.unique(subjects[has_view], return_inverse=True)
    if len(distinct) < _FEWEST_SUBJECTS:
        return np.empty(0)
    parts = []
    for fold in (rows[subject % _FOLDS == number] for number in range(_FOLDS)):
        shape, scale = _own_shape(moments - Moments.of(fold))
        parts.append(shape.log_distance(fold * scale))
    distances = np.concatenate(parts)
    quantiles = np.quantile(distances, 1 - TAILS)
    # Beyond the furthest row seen, take the tail to be exponential.
    decay = (quantiles[2] - quantiles[0]) / np.log(TAILS[0] / TAILS[2])
    unseen: np.ndarray = decay * np.log(1 / ((len(distinct) + 1) * TAILS)).clip(0)
    return np.asarray(quantiles + unseen)


def solve_familiarity(moments: Moments, reject_rate: float) -> Arrays:
    """One domain's part of what `familiarities` reads."""
    shape, scale = _own_shape(moments)
    typical, limit = np.log1p(len(shape.centre)), np.inf
    if len(moments.quantiles):
        typical = moments.quantiles[0]
        if reject_rate:
            limit = np.interp(-np.log(reject_rate), -np.log(TAILS), moments.quantiles) + 1e-3
    return {
        "own_centres": shape.centre,
        "own_axes": shape.axes.astype(np.float32),
        "scales": np.array(scale),
        "typical": np.array(typical),
        "limits": np.array(limit),
    }


def familiarities(arrays: Arrays, rows: np.ndarray, costs: np.ndarray | None = None) -> np.ndarray:
    """[rows, domains]. Negative means beyond that domain's limit.

    Within the limit, a row is the more familiar the better this domain fits it than domains do on
    average. That cancels what makes a row odd everywhere, such as a rare word.
    """
    shapes = zip(
        map(Ellipsoid, arrays["own_centres"], arrays["own_axes"]), arrays["scales"], strict=True
    )
    distances = np.stack([shape.log_distance(rows * scale) for shape, scale in shapes], 1)
    excess = distances - arrays["typical"]
    contrast = _CONTRAST * excess.mean(1, keepdims=True) - excess
    if costs is not None:  # A router's costs share one scale, so they compare best.
        contrast += _COST_WEIGHT * (costs.mean(1, keepdims=True) - costs)
    margin = arrays["limits"] - distances
    return np.where(margin < 0, margin, np.logaddexp(0, contrast))


def _own_shape(moments: Moments) -> tuple[Ellipsoid, float]:
    """The domain's ellipsoid, and the factor that brings a row into its units."""
    if moments not in _SHAPES:
        covariance = moments.covariance
        floor = variance_floor(covariance, moments.mean, _SHRINKAGE)
        shape, _ = Ellipsoid.of(moments.mean / np.sqrt(floor), covariance / floor)
        _SHAPES[moments] = shape, floor**-0.5
    return _SHAPES[moments]
