"""An expert for each domain, and a router that is solved from their moments."""

from dataclasses import replace
from functools import cache

from cfr_ray.compare.baselines.base import (
    Baseline,
    Choose,
    Experiment,
    over_experts,
    over_own_experts,
    size_of,
)
from cfr_ray.config.settings import RouterSettings
from cfr_ray.routing.moments import load_moments
from cfr_ray.routing.router import Router


def as_released(experiment: Experiment) -> Baseline:
    """What `learn` releases, with heads and closed sets where the settings allow them."""
    experts = {name: experiment.released_expert(name) for name in experiment.names}
    loras = {name: expert.lora for name, expert in experts.items() if expert.lora}
    choose, size = own_router(experiment)
    size += sum(expert.size for expert in experts.values())
    return replace(
        over_experts(loras, "cfr-ray", choose, size),
        readout={name: expert.readout for name, expert in experts.items()},
        fallback=experiment.settings.router.refusal,
    )


def by_lora_alone(experiment: Experiment) -> Baseline:
    return over_own_experts(experiment, "cfr-ray, LoRA alone", *own_router(experiment))


def as_in_the_paper(experiment: Experiment) -> Baseline:
    router = _solved(experiment, RouterSettings(kind="ridge", reject_rate=0), {})
    return over_own_experts(experiment, "CF-Router as in the paper", *router)


def own_router(experiment: Experiment) -> tuple[Choose, int]:
    """The agent's router, and the bytes of it and of the moments."""
    return _solved(experiment, experiment.settings.router, _own_rates(experiment))


def router_at(
    experiment: Experiment, stage: int, settings: RouterSettings, own: dict[str, RouterSettings]
) -> Router:
    names = experiment.names[: stage + 1]
    moments = {name: load_moments(experiment.moments(name)).copy for name in names}
    return Router.solve(moments, settings, own=own)


def _solved(
    experiment: Experiment, settings: RouterSettings, own: dict[str, RouterSettings]
) -> tuple[Choose, int]:
    router = cache(lambda stage: router_at(experiment, stage, settings, own))
    stored = [*map(experiment.moments, experiment.names), router(len(experiment.names) - 1).dump()]
    return lambda stage, rows: router(stage).route(rows.features), sum(map(size_of, stored))


def _own_rates(experiment: Experiment) -> dict[str, RouterSettings]:
    """A comparison routes every row, also those of a domain that answers only by name."""
    own = experiment.settings.own_routers
    return {name: each.model_copy(update={"by_name": False}) for name, each in own.items()}
