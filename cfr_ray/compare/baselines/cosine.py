"""Each row goes to the domain whose mean feature is nearest by cosine."""

from cfr_ray.compare.baselines.base import Baseline, Experiment, HeldOut, over_own_experts, route_to
from cfr_ray.compare.baselines.prototypes import Prototypes
from cfr_ray.routing.router import Route


def build(experiment: Experiment) -> Baseline:
    prototypes = Prototypes(experiment, ["prompt"])

    def choose(stage: int, rows: HeldOut) -> list[Route]:
        return [*map(route_to, prototypes.nearest(stage, rows))]

    return over_own_experts(experiment, "Cosine prototypes", choose, prototypes.size)
