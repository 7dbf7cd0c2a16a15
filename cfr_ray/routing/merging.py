"""Domains' moments as one, and how far apart they are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
from scipy.spatial.distance import cdist

from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import DomainMoments, Features, Moments, add_moments


def merged_moments(domains: Sequence[DomainMoments]) -> DomainMoments:
    """It keeps every centre and the larger quantiles, so that it turns no more rows away."""
    merged = add_moments(domains)
    for view, total in merged.items():
        own = [domain[view] for domain in domains if view in domain]
        groups = [each.groups for each in own if each.groups]
        quantiles = [each.quantiles for each in own if len(each.quantiles)] or [np.empty(0)]
        merged[view] = replace(
            total,
            quantiles=np.max(quantiles, 0),
            groups=reduce(add, groups) if groups else None,
            strangers=np.concatenate([each.strangers for each in own]),
        )
    return merged


def centres_of(moments: Mapping[str, Moments]) -> Features:
    return {
        view: np.atleast_2d(moments[view].centres) for view in moments.keys() & VIEWS or moments
    }


def distance(first: Features, second: Features) -> float:
    """The cosine distance from a centre to the other domain's nearest, over all centres and views.

    A view that only one of the two has counts as 1, like unrelated rows.
    """

    def in_view(view: str) -> float:
        if view not in first or view not in second:
            return 1.0
        apart = cdist(first[view], second[view], "cosine")
        return float(apart.min(0).mean() + apart.min(1).mean()) / 2

    return float(np.mean([*map(in_view, first.keys() | second.keys())]))
