"""Corrections in closed form: a few rows go into a domain's moments, its routing and its head."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.data.weights import Files, Weights
from cfr_ray.heads.correcting import with_corrections
from cfr_ray.heads.head import Head, HeadMoments
from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import Features, Groups, Moments, dump_moments, load_moments, present
from cfr_ray.routing.pins import dump_pins, load_pins, new_pins
from cfr_ray.routing.router import Router
from cfr_ray.stages.reduce import OF_ONE_ROW


def corrected_moments(
    earlier: Weights, features: Features, router: Router, name: str, embedded: Collection[str]
) -> Files:
    """Add the rows to a domain's moments, and make sure that the router sends them there.

    A row that it sends elsewhere or doubts is pinned, and becomes a centre for rows like it.
    The quantiles stay, since corrections are no sample of the domain's rows.
    """
    files = earlier.read()
    routes, moments = router.route(features), load_moments(files)
    strays = np.array(
        [[*r.shares] != [name] or r.other_question or r.familiarity < 0 for r in routes]
    )
    # A follow-up, such as "and in euros?", says nothing of the domain, so it is no centre.
    leans = np.array([route.leans for route in routes])
    with threadpool_limits(1):
        for view in features.keys() - OF_ONE_ROW:
            rows, added = features[view], Moments.of(features[view])
            old = moments.get(view)
            moments[view] = replace(old + added, quantiles=old.quantiles) if old else added
            if view in VIEWS and view in embedded:
                own = rows[present(rows) & (strays & ~leans if old else True)].astype(np.float64)
                groups = Groups(np.ones(len(own)), own)
                groups = old.groups + groups if old and old.groups else groups
                moments[view] = replace(moments[view], groups=groups)
    pins = new_pins(features, strays | leans, router.arrays)
    return dump_moments(moments) | dump_pins([load_pins(files), pins])


def corrected_head(
    earlier: Weights, features: Features, answers: Sequence[str], labels: np.ndarray
) -> tuple[Head, Files]:
    """Return the head that has these rows right, and its moments."""
    old = HeadMoments.load(earlier.read())
    assert old is not None
    with threadpool_limits(1):
        moments = with_corrections(old, features, answers, labels)
        return moments.solve(), moments.dump()
