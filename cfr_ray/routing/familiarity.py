"""How far a row lies from a domain, against how far the domain's own unseen rows lay.

The limit uses the domain's own moments alone. So the quantiles taken when it was learned stay
true, whatever is learned or forgotten later. In the backbone's views the distance is
Mahalanobis's. In an embedder's, it is the cosine distance to the nearest of the domain's centres.
"""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from cfr_ray.routing.ellipsoid import Ellipsoid
from cfr_ray.routing.kind import Arrays, row_count
from cfr_ray.routing.linalg import ON_CPU, Algebra
from cfr_ray.routing.moments import (
    DomainMoments,
    Features,
    Groups,
    Moments,
    present,
    variance_floor,
)

TAILS = np.array([0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001])
"""The shares of unseen rows that lie beyond each stored quantile."""
FEWEST_SUBJECTS = 20
UNRELATED = 0.7
"""The cosine distance of rows that have nothing in common. It limits a domain with no quantiles."""
_SAME, REWORDED = 0.15, 0.25
"""The least that a typical cosine distance and its limit can be, even if all rows are alike."""
_FOLDS = 5
_SHRINKAGE, _COSINE_SHRINKAGE = 0.3, 2.0
_CONTRAST = 0.9
_COST_WEIGHT = 8
_FEWEST_STRANGERS, _STRANGERS_AN_OWN_ROW = 10, 0.25
"""From this many on, out-of-scope rows are taken to be at least this frequent in use."""
_SHAPES = WeakKeyDictionary[Moments, dict[type[Algebra], tuple[Ellipsoid, float]]]()
"""For a caller that solves many routers from the same moments."""


def distance_quantiles(
    moments: Moments,
    rows: np.ndarray,
    subjects: np.ndarray,
    regroup: Callable[[np.ndarray], Groups] | None = None,
) -> np.ndarray:
    """Cross-validate on some of the rows behind `moments`. Empty if they are too few to tell.

    `subjects` hashes each row's image or prompt. Rows of one subject are left out together.
    `regroup` gives the groups of the rows that a mask keeps.
    """
    distinct, subject = np.unique(subjects, return_inverse=True)
    if len(distinct) < FEWEST_SUBJECTS:
        return np.empty(0)
    parts = []
    for held in (subject % _FOLDS == number for number in range(_FOLDS)):
        rest = replace(moments - Moments.of(rows[held]), groups=regroup(~held) if regroup else None)
        parts.append(_distance(*_own_shape(rest), rows[held]))
    quantiles = np.quantile(np.concatenate(parts), 1 - TAILS)
    if regroup:
        return np.asarray(quantiles)
    # Beyond the furthest row seen, take the tail to be exponential.
    decay = (quantiles[2] - quantiles[0]) / np.log(TAILS[0] / TAILS[2])
    unseen: np.ndarray = decay * np.log(1 / ((len(distinct) + 1) * TAILS)).clip(0)
    return np.asarray(quantiles + unseen)


def solve_familiarity(moments: Moments, reject_rate: float, algebra: Algebra = ON_CPU) -> Arrays:
    """One domain's part of what `distances` and `familiarities` read."""
    shape, scale = _own_shape(moments, algebra)
    typical, limit = np.log1p(len(shape.centre)), np.inf
    if moments.groups:
        typical, limit = REWORDED, UNRELATED
    if len(moments.quantiles):
        typical = moments.quantiles[0]
        tail = -np.log(reject_rate or 1)
        limit = np.interp(tail, -np.log(TAILS), moments.quantiles) + 1e-3
        limit = _taught_limit(moments, typical, limit)
    if moments.groups:
        typical, limit = max(typical, _SAME), max(limit, REWORDED)
    arrays = {
        "own_centres": shape.centre,
        "own_axes": shape.axes.astype(np.float32),
        "scales": np.array(scale),
        "typical": np.array(typical),
        "limits": np.array(limit if reject_rate else np.inf),
    }
    if moments.groups:
        # A domain with too few rows to know its spread competes only for rows that are like them.
        arrays["reach"] = np.array(np.inf if len(moments.quantiles) else UNRELATED)
    return arrays


def stranger_distances(moments: DomainMoments, features: Features) -> dict[str, np.ndarray]:
    """By view, how far these rows lie from a domain. A row's image decides, if both have one."""
    found: dict[str, np.ndarray] = {}
    left = np.ones(row_count(features) if features else 0, bool)
    for view in ("image", "text"):
        if view in features and view in moments:
            rows = left & present(features[view])
            found[view] = _distance(*_own_shape(moments[view]), features[view][rows].astype(float))
            left &= ~rows
    return found


def with_strangers(moments: DomainMoments, features: Features) -> DomainMoments:
    """The moments with the distances of these out-of-scope rows added."""
    return moments | {
        view: replace(moments[view], strangers=np.append(moments[view].strangers, found))
        for view, found in stranger_distances(moments, features).items()
    }


def _taught_limit(moments: Moments, lowest: float, highest: float) -> float:
    """The limit at which the fewest own rows are turned away and the fewest strangers let in."""
    strangers = np.sort(moments.strangers)
    limits = np.append(highest, strangers[(lowest < strangers) & (strangers < highest)] - 1e-4)
    lost = moments.count * np.exp(np.interp(limits, moments.quantiles, np.log(TAILS)))
    weight = 1.0
    if len(strangers) >= _FEWEST_STRANGERS:
        weight = max(1.0, _STRANGERS_AN_OWN_ROW * moments.count / len(strangers))
    return float(limits[(lost + weight * strangers.searchsorted(limits)).argmin()])


def distances(arrays: Arrays, rows: np.ndarray) -> np.ndarray:
    """[rows, domains]."""
    shapes = map(Ellipsoid, arrays["own_centres"], arrays["own_axes"])
    pairs = zip(shapes, arrays["scales"], strict=True)
    return np.stack([_distance(shape, scale, rows) for shape, scale in pairs], 1)


def familiarities(
    arrays: Arrays, _: np.ndarray, distances: np.ndarray, costs: np.ndarray | None = None
) -> np.ndarray:
    """[rows, domains]. Negative means beyond that domain's limit.

    Within the limit of a Mahalanobis distance, a row is the more familiar the better this domain
    fits it than domains do on average. That cancels what makes a row odd everywhere.
    """
    if "reach" in arrays:
        return np.asarray(arrays["limits"].clip(max=2) - distances)
    excess = distances - arrays["typical"]
    contrast = _CONTRAST * excess.mean(1, keepdims=True) - excess
    if costs is not None:  # A router's costs share one scale, so they compare best.
        contrast += _COST_WEIGHT * (costs.mean(1, keepdims=True) - costs)
    margin = arrays["limits"] - distances
    return np.where(margin < 0, margin, np.logaddexp(0, contrast))


def _distance(shape: Ellipsoid, scale: float, rows: np.ndarray) -> np.ndarray:
    return (
        shape.cosine_distance(rows) if shape.centre.ndim == 2 else shape.log_distance(rows * scale)
    )


def _own_shape(moments: Moments, algebra: Algebra = ON_CPU) -> tuple[Ellipsoid, float]:
    """The domain's ellipsoid, and the factor that brings a row into its units."""
    known = _SHAPES.setdefault(moments, {})
    if type(algebra) not in known:
        covariance = moments.within
        share = _COSINE_SHRINKAGE if moments.groups else _SHRINKAGE
        floor = variance_floor(covariance, moments.mean, share)
        shape, _ = Ellipsoid.of(moments.centres / np.sqrt(floor), covariance / floor, algebra)
        known[type(algebra)] = shape, floor**-0.5
    return known[type(algebra)]
