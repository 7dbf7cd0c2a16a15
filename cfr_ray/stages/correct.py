"""Corrections in closed form: a few rows go into a domain's moments, its routing and its head."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.data.weights import Files, Weights
from cfr_ray.heads.correcting import with_corrections
from cfr_ray.heads.head import Head
from cfr_ray.heads.moments import HeadMoments
from cfr_ray.routing.familiarity import with_strangers
from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import (
    Features,
    Groups,
    Moments,
    dump_moments,
    load_moments,
    present,
    take,
)
from cfr_ray.routing.pins import dump_pins, load_pins, new_pins
from cfr_ray.routing.router import Router
from cfr_ray.stages.reduce import OF_ONE_ROW, Reduced


def corrected_moments(
    earlier: Weights,
    features: Features,
    out_of_scope: np.ndarray,
    router: Router,
    name: str,
    embedded: Collection[str],
) -> Reduced:
    """Add the rows to a domain's moments, and make sure that the router sends them there.

    A row that it sends elsewhere or doubts is pinned, and becomes a centre for rows like it.
    One that is out of scope is pinned to be refused.
    The quantiles stay, since corrections are no sample of the domain's rows.
    """
    files, centres = earlier.read(), dict[str, np.ndarray]()
    routes = router.route(features, name if name in router.by_name else None)
    strays = np.array(
        [[*r.shares] != [name] or r.other_question or r.familiarity < 0 for r in routes]
    )
    # A follow-up, such as "and in euros?", says nothing of the domain, so it is no centre.
    leans, moments = np.array([route.leans for route in routes]), load_moments(files)
    with threadpool_limits(1):
        for view in take(features, ~out_of_scope).keys() - OF_ONE_ROW:
            rows, old = features[view], moments.get(view)
            centres[view], total = np.full(len(rows), -1), Moments.of(rows[~out_of_scope])
            if old:
                total = replace(old + total, quantiles=old.quantiles, strangers=old.strangers)
            if view in VIEWS and view in embedded:
                own = present(rows) & ~out_of_scope & (strays & ~leans if old else True)
                groups = Groups(np.ones(own.sum()), rows[own].astype(np.float64))
                groups = old.groups + groups if old and old.groups else groups
                centres[view][own] = np.arange(len(groups.counts) - own.sum(), len(groups.counts))
                total = replace(total, groups=groups)
            moments[view] = total
        moments = with_strangers(moments, take(features, out_of_scope))
    pins = new_pins(features, strays | leans | out_of_scope, out_of_scope, router.arrays)
    return Reduced(dump_moments(moments) | dump_pins([load_pins(files), pins]), centres)


def corrected_head(
    earlier: Weights, features: Features, answers: Sequence[str | None]
) -> tuple[Head, Files, np.ndarray]:
    """Return the head that has these rows right, its moments, and how often each row counts."""
    moments, weights = HeadMoments.load(earlier.read()), np.zeros(len(answers), np.int64)
    assert moments is not None
    answered = np.array([answer is not None for answer in answers])
    with threadpool_limits(1):
        if not answered.any():
            return moments.solve(), moments.dump(), weights
        rows = take(features, answered), [*filter(None, answers)]
        moments, head, weights[answered] = with_corrections(moments, *rows)
    return head, moments.dump(), weights
