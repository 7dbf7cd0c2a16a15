"""What a head reads of a row. The maps are fixed, so the moments of any two heads can be added."""

from functools import cache

import numpy as np

from cfr_ray.routing.moments import Features, Moments, present
from cfr_ray.routing.pins import unit_rows

WAVES = 2048
"""How many Fourier features a new head has. 3,072 gain half a point, at twice the storage."""
_KERNEL_SCALE = 0.75
"""Stored heads depend on it."""

_LINEAR_PENALTY = 0.5
"""For each row, on features of unit variance."""
_FOURIER_PENALTY = 500
"""For all rows together, so it matters less as a domain grows."""
_FLOOR = 0.05
"""The share of the mean variance that each feature's own is raised by."""


def linear_rows(features: Features, width: int | None = None) -> np.ndarray:
    """The text, then all that is known of the image, or zeros for a row with none."""
    parts = (features.get("text"), features.get("detail", features.get("image")))
    return _cut_or_padded([part for part in parts if part is not None], width)


def fourier_rows(features: Features, waves: int, width: int | None = None) -> np.ndarray:
    """Random Fourier features of the text, for the kernel exp(-0.75 |x - y|²), then the image.

    Beside an image, half of them are multiplied by random projections of it. Through those, the
    question can decide what the image's features mean.
    """
    text, half = unit_rows(features["text"].astype(np.float32)), waves // 2
    angles = text @ _directions(text.shape[1], half, seed=0) * (2 * _KERNEL_SCALE) ** 0.5
    rows = np.stack([np.cos(angles), np.sin(angles)], 2).reshape(len(text), waves) / half**0.5
    if "image" not in features or width == waves:
        return _cut_or_padded([rows], width)
    image, has_image = features["image"], present(features["image"])
    projections = unit_rows(image[has_image]) @ _directions(image.shape[1], half, seed=1)
    rows[has_image, half:] *= projections
    return _cut_or_padded([rows, features.get("detail", image)], width)


def linear_penalty(moments: Moments) -> np.ndarray:
    """[width]: what is added to the diagonal of the scatter matrix."""
    variances = _variances(moments)
    floored: np.ndarray = variances + _FLOOR * variances.mean() + 1e-9
    return _LINEAR_PENALTY * moments.count * floored


def fourier_penalty(moments: Moments, waves: int) -> np.ndarray:
    """The same for `fourier_rows`. The features of each half of the waves share one variance."""
    variances, half = _variances(moments), waves // 2
    floor = _FLOOR * variances.mean() + 1e-5 * np.mean(moments.mean**2)
    text, products = variances[:half].mean(), variances[half:waves].mean()
    if len(variances) > waves:
        # Where all rows ask the same, the products add only noise for a reworded question.
        products /= waves * text + 1e-3
    variances[:half], variances[half:waves] = text, products
    penalty: np.ndarray = _FOURIER_PENALTY * (variances + floor)
    return penalty


def _variances(moments: Moments) -> np.ndarray:
    return np.asarray(np.diag(moments.gram) / moments.count - moments.mean**2).clip(0)


@cache
def _directions(width: int, count: int, seed: int) -> np.ndarray:
    # NumPy promises that RandomState gives the same numbers in every version.
    return np.random.RandomState(seed).standard_normal((width, count)).astype(np.float32)


def _cut_or_padded(parts: list[np.ndarray], width: int | None) -> np.ndarray:
    rows = np.concatenate(parts, 1, dtype=np.float64)[:, :width]
    rows[np.isnan(rows)] = 0
    missing = (width or 0) - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, missing))) if missing > 0 else rows
