"""A Gaussian per domain: the default router, and LEAR's expert selection.

Each domain's covariance is the pooled one plus a share of its own. Features are whitened by the
pooled covariance once, so a domain adds only a centre and a few axes to the router.
"""

from collections.abc import Callable, Iterable

import numpy as np

from cfr_ray.routing.ellipsoid import Ellipsoid, leading_axes
from cfr_ray.routing.moments import Moments, variance_floor
from cfr_ray.settings import RouterSettings

MAX_WIDTH = 1024
_FEWEST_ROWS = 30
Arrays = dict[str, np.ndarray]


def solve_gaussians(domains: Callable[[], Iterable[Moments]], settings: RouterSettings) -> Arrays:
    """`domains` is read twice, one domain at a time. Each counts alike, whatever its size."""
    whitening = _whitening(domains(), settings.shrinkage)
    centres, axes, biases = [], [], []
    for moments in domains():
        own = whitening.T @ moments.covariance @ whitening
        shape, log_determinant = Ellipsoid.of(moments.mean @ whitening, settings.own_share * own)
        centres.append(shape.centre)
        axes.append(shape.axes.astype(np.float32))
        # Few rows show little of a domain's spread, so its new rows seem further off than they are.
        allowance = settings.small_domain_bonus / max(moments.count, _FEWEST_ROWS)
        biases.append(log_determinant / len(own) - allowance)
    return {
        "whitening": whitening.astype(np.float32),
        "centres": np.stack(centres),
        "axes": np.stack(axes),
        "biases": np.array(biases),
    }


def gaussian_costs(arrays: Arrays, rows: np.ndarray) -> np.ndarray:
    """[rows, domains]: the negative log-likelihood per feature, up to a constant."""
    whitened = rows @ arrays["whitening"]
    shapes = map(Ellipsoid, arrays["centres"], arrays["axes"])
    costs: np.ndarray = np.stack([s.log_distance(whitened) for s in shapes], 1) + arrays["biases"]
    return costs


def _whitening(domains: Iterable[Moments], shrinkage: float) -> np.ndarray:
    """[width, at most MAX_WIDTH], under which the shrunk pooled covariance is the identity."""
    pooled, means = np.zeros(()), []
    for moments in domains:
        pooled = pooled + moments.covariance
        means.append(moments.mean)
    pooled /= len(means)
    centres = np.stack(means)
    floor = variance_floor(pooled, centres[0], shrinkage)
    basis = np.eye(min(len(pooled), MAX_WIDTH))
    if len(pooled) > MAX_WIDTH:
        centres -= centres.mean(0)
        basis = leading_axes(pooled + centres.T @ centres / len(centres), MAX_WIDTH)[1]
        pooled = basis.T @ pooled @ basis
    variances, axes = leading_axes(pooled, len(pooled))
    whitening: np.ndarray = basis @ (axes / np.sqrt(variances + floor))
    return whitening
