"""Both solvers on both kinds of view, so that the two can be told apart.

With `ridge`, which is the paper's solver on the paper's `prompt` view, these make a square. The
other views are `text` and `image`, from the agent's embedders if it has any. No row is turned
away, and the Gaussian has one centre for a domain, since the `prompt` view has no groups.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from cfr_ray.compare.baselines.base import (
    Baseline,
    Experiment,
    HeldOut,
    over_own_experts,
    route_to,
    size_of,
)
from cfr_ray.config.settings import RouterSettings
from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import DomainMoments, Features, PackedMoments, dump_moments
from cfr_ray.routing.ridge import solve_ridge
from cfr_ray.routing.router import Route, Router

Score = Callable[[Features], np.ndarray]
_OWN_VIEWS = {view: view for view in VIEWS}


def ridge_on_views(experiment: Experiment) -> Baseline:
    return _build(experiment, "Ridge on the text and image views", _ridge, _OWN_VIEWS)


def gaussian_on_views(experiment: Experiment) -> Baseline:
    return _build(experiment, "Gaussian on the text and image views", _gaussian, _OWN_VIEWS)


def gaussian_on_prompt(experiment: Experiment) -> Baseline:
    return _build(experiment, "Gaussian on the prompt view", _gaussian, {"prompt": "text"})


def _build(
    experiment: Experiment,
    title: str,
    solve: Callable[[Sequence[DomainMoments]], Score],
    views: Mapping[str, str],
) -> Baseline:
    """`views` are those to read, each with the name that the solver knows it by."""
    names = experiment.names
    domains = [
        {new: replace(moments[old], groups=None) for old, new in views.items() if old in moments}
        for moments in (PackedMoments(experiment.moments(name)) for name in names)
    ]
    solved = cache(lambda stage: solve(domains[: stage + 1]))

    def choose(stage: int, rows: HeldOut) -> list[Route]:
        features = {new: rows.features[old] for old, new in views.items() if old in rows.features}
        return [route_to(names[best]) for best in solved(stage)(features).argmax(1)]

    size = sum(size_of(dump_moments(moments)) for moments in domains)
    return over_own_experts(experiment, title, choose, size)


def _gaussian(domains: Sequence[DomainMoments]) -> Score:
    readers = {str(number): moments.copy for number, moments in enumerate(domains)}
    router = Router.solve(readers, RouterSettings(reject_rate=0), order=list(readers))
    return lambda features: -router.costs(features)


def _ridge(domains: Sequence[DomainMoments]) -> Score:
    """One regression for each view, whose scores add up. Moments have no products across views."""
    weights = {}
    for view in VIEWS:
        if having := [number for number, moments in enumerate(domains) if view in moments]:
            solved = solve_ridge((domains[n][view] for n in having), RouterSettings().ridge)
            weights[view] = solved @ np.eye(len(domains))[having]
    return partial(_summed_scores, weights)


def _summed_scores(weights: Mapping[str, np.ndarray], features: Features) -> np.ndarray:
    scores = [np.nan_to_num(features[v]) @ each for v, each in weights.items() if v in features]
    return np.asarray(np.sum(scores, 0))
