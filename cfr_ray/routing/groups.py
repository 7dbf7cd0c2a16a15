"""Cutting a domain's rows into groups, each of which gives the router a centre."""

import warnings

import numpy as np

from cfr_ray.routing.moments import FEWEST_ROWS_A_SUM, Groups

_ROWS_A_CLUSTER, _MOST_CLUSTERS, _MOST_ANSWERS = 12, 64, 256
_FEWEST_ANSWERS, _COVERED = 4, 0.8


def find_groups(rows: np.ndarray, labels: np.ndarray, fewest: int = FEWEST_ROWS_A_SUM) -> Groups:
    """By answer where the answers are a set of topics, and otherwise by clustering."""
    rows = rows.astype(np.float64)
    members = _large(labels, fewest)
    covered = sum(map(len, members)) >= _COVERED * len(rows)
    enough = min(_FEWEST_ANSWERS, len(rows) // _ROWS_A_CLUSTER)
    if not (covered and enough <= len(members) <= _MOST_ANSWERS):
        members = _large(_clusters(rows), fewest) or [np.arange(len(rows))]
    counts = np.array([*map(len, members)], np.float64)
    return Groups(counts, np.stack([rows[each].mean(0) for each in members]))


def _large(labels: np.ndarray, fewest: int) -> list[np.ndarray]:
    values, counts = np.unique(labels[labels >= 0], return_counts=True)
    return [np.flatnonzero(labels == value) for value in values[counts >= fewest]]


def _clusters(rows: np.ndarray) -> np.ndarray:
    count = min(len(rows) // _ROWS_A_CLUSTER, _MOST_CLUSTERS, len(np.unique(rows, axis=0)))
    if count < 2:
        return np.zeros(len(rows), int)
    from sklearn.cluster import KMeans

    with warnings.catch_warnings(action="ignore"):  # Of rows that are nearly the same.
        return np.asarray(KMeans(count, n_init=1, random_state=0).fit_predict(rows))
