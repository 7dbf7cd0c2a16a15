"""LEAR as `learn` runs it, without its three losses, and with the domain given."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cfr_ray.compare.baselines.base import (
    Baseline,
    Choose,
    Experiment,
    HeldOut,
    TrainedExpert,
    Training,
    all_to,
    route_to,
    size_of,
)
from cfr_ray.compare.baselines.closed_form import own_router, router_at
from cfr_ray.data.weights import Weights
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.routing.router import Route

NO_LOSSES = {"lear.mi_weight": 0, "lear.kl_weight": 0, "lear.hsic_weight": 0}


def build(experiment: Experiment) -> Baseline:
    return _routed(experiment, "LEAR", {}, *own_router(experiment))


def without_losses(experiment: Experiment) -> Baseline:
    return _routed(experiment, "LEAR without its losses", NO_LOSSES, *own_router(experiment))


def with_the_domain_given(experiment: Experiment) -> Baseline:
    title = "LEAR, domain given"
    return _routed(experiment, title, {}, lambda _, rows: all_to(rows, rows.domain), 0)


def _routed(
    experiment: Experiment, title: str, changes: Mapping[str, Any], route: Choose, size: int
) -> Baseline:
    trained: dict[str, TrainedExpert] = {}
    releases: list[dict[str, Weights]] = []
    for stage, name in enumerate(experiment.names):
        previous = None
        if releases:
            router = router_at(experiment, stage - 1, experiment.settings.router, {})
            previous = ExpertSet(stage, router, releases[-1], 1)
        training = Training(name, [name], previous=previous, changes=changes, shared=not changes)
        trained[name] = experiment.train(training)
        shared = trained[name].weights.shared  # Every expert now runs on these branches.
        releases.append({n: replace(each.weights, shared=shared) for n, each in trained.items()})

    last = len(releases) - 1  # Its experts go by their domains' names, for the routing figure.
    earlier = {f"{n} {at}": each for at in range(last) for n, each in releases[at].items()}

    def choose(stage: int, rows: HeldOut) -> list[Route]:
        named = (each.expert for each in route(stage, rows))
        return [route_to(name if stage == last else f"{name} {stage}") for name in named]

    return Baseline(
        title,
        choose,
        earlier | releases[last],
        sum(expert.seconds for expert in trained.values()),
        size + sum(e.size for e in trained.values()) + (size_of(shared.read()) if shared else 0),
        routes=True,
    )
