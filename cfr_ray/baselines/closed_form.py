"""An expert for each domain, and a router that is solved from their moments."""

from functools import cache

from cfr_ray.baselines.base import Baseline, Experiment, over_own_experts, size_of
from cfr_ray.config.settings import RouterSettings
from cfr_ray.routing.moments import load_moments
from cfr_ray.routing.router import Route, Router


def with_own_router(experiment: Experiment) -> Baseline:
    return _build(
        experiment, "cfr-ray", experiment.settings.router, experiment.settings.reject_rates
    )


def as_in_the_paper(experiment: Experiment) -> Baseline:
    settings = RouterSettings(kind="ridge", reject_rate=0)
    return _build(experiment, "CF-Router as in the paper", settings, {})


def _build(
    experiment: Experiment, title: str, settings: RouterSettings, reject_rates: dict[str, float]
) -> Baseline:
    names = experiment.names
    stored = {name: experiment.moments(name) for name in names}

    @cache
    def router(stage: int) -> Router:
        moments = {name: load_moments(stored[name]).copy for name in names[: stage + 1]}
        return Router.solve(moments, settings, reject_rates=reject_rates)

    def choose(stage: int, domain: str) -> list[Route]:
        return router(stage).route(experiment.test_features(domain))

    size = sum(map(size_of, [*stored.values(), router(len(names) - 1).dump()]))
    return over_own_experts(experiment, title, choose, size)
