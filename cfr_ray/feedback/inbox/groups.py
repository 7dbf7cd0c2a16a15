"""Finding requests that are alike among those that no domain takes."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster import hierarchy
from sklearn.cluster import AgglomerativeClustering
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from cfr_ray.feedback.inbox.cases import Case
from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import FEWEST_ROWS_A_SUM
from cfr_ray.routing.router import Router

MOST_GROUPED = 5000
"""Clustering takes time and memory by the square of its rows."""
MOST_GROUPS, FEWEST_ROWS = 20, FEWEST_ROWS_A_SUM
_NEIGHBOURS = 3
_NEAR, _ALIKE = 0.75, 0.85
"""As shares of the distance between unrelated rows: how near a row's neighbours must be, and the
mean distance up to which two clusters join."""


def find_groups(cases: Sequence[Case], router: Router) -> list[list[Case]]:
    """The largest first. Within each, requests that are alike stand side by side.

    Those with images are grouped by their images, and the others by their last question.
    """
    groups, views = [], [case.request.views() for case in cases]
    for view in VIEWS:
        own = [at for at, row in enumerate(views) if view in row]
        own = [at for at in own if view == "image" or "image" not in views[at]]
        if len(own) >= FEWEST_ROWS:
            rows = np.stack([views[at][view] for at in own])
            clusters = clusters_of(rows, router.arrays.get(f"{view}.own_centres"))
            groups += [[cases[own[at]] for at in members] for members in clusters]
    return sorted(groups, key=lambda group: -len(group))[:MOST_GROUPS]


def clusters_of(rows: np.ndarray, known: np.ndarray | None) -> list[np.ndarray]:
    """Average linkage on the cosine distance, of the rows that have near neighbours.

    What counts as far differs from one embedder to the next. These rows are unrelated to the
    `known` domains' centres, so their mean distance from those gives the scale.
    """
    rows, unrelated = normalize(rows.astype(np.float64) + 1e-12), 1.0
    if known is not None:
        centres = normalize(np.unique(known.reshape(-1, rows.shape[1]), axis=0))
        unrelated = max(1 - rows.mean(0) @ centres.mean(0), 1e-6)
    reach, _ = NearestNeighbors(n_neighbors=_NEIGHBOURS, metric="cosine").fit(rows).kneighbors()
    kept = np.flatnonzero(reach[:, -1] < _NEAR * unrelated)
    if len(kept) < FEWEST_ROWS:
        return []
    labels = AgglomerativeClustering(
        None, metric="cosine", linkage="average", distance_threshold=_ALIKE * unrelated
    ).fit_predict(rows[kept])
    large = (kept[labels == label] for label in np.flatnonzero(np.bincount(labels) >= FEWEST_ROWS))
    return [at[hierarchy.leaves_list(hierarchy.average(rows[at]))] for at in large]
