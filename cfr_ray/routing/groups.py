"""Cutting a domain's rows into groups, each of which gives the router a centre."""

import warnings

import numpy as np

from cfr_ray.routing.moments import Groups

MOST_ANSWERS = 1024
_ROWS_A_CLUSTER, _MOST_CLUSTERS = 12, 64
_FEWEST_ANSWERS, _COVERED = 4, 0.8


def find_members(
    rows: np.ndarray, labels: np.ndarray, fewest: int, *, every_answer: bool = False
) -> np.ndarray:
    """Return each row's group, or -1. A group has at least `fewest` rows.

    Groups are by answer where the answers are a set of topics, and otherwise by clustering.
    With `every_answer`, a rarer answer is a group too.
    """
    groups = _large(labels, 1 if every_answer else fewest)
    enough = min(_FEWEST_ANSWERS, max(1, len(rows) // _ROWS_A_CLUSTER))
    if (groups >= 0).mean() >= _COVERED and enough <= groups.max() + 1 <= MOST_ANSWERS:
        return groups
    groups = _large(_clusters(rows.astype(np.float64)), fewest)
    return groups if groups.max() >= 0 else np.zeros(len(rows), int)


def groups_of(rows: np.ndarray, members: np.ndarray) -> Groups:
    each = [rows[members == group].astype(np.float64) for group in range(members.max() + 1)]
    return Groups(np.array([*map(len, each)], np.float64), np.stack([e.mean(0) for e in each]))


def _large(labels: np.ndarray, fewest: int) -> np.ndarray:
    """The labels numbered from 0, with -1 for those that too few rows have."""
    values, counts = np.unique(labels[labels >= 0], return_counts=True)
    large = values[counts >= fewest]
    return np.where(np.isin(labels, large), large.searchsorted(labels), -1)


def _clusters(rows: np.ndarray) -> np.ndarray:
    count = min(len(rows) // _ROWS_A_CLUSTER, _MOST_CLUSTERS, len(np.unique(rows, axis=0)))
    if count < 2:
        return np.zeros(len(rows), int)
    from sklearn.cluster import KMeans

    with warnings.catch_warnings(action="ignore"):  # Of rows that are nearly the same.
        return np.asarray(KMeans(count, n_init=1, random_state=0).fit_predict(rows))
