"""Each row goes to the domain whose mean feature is nearest by cosine."""

import numpy as np

from cfr_ray.baselines.base import Baseline, Experiment, over_own_experts, route_to
from cfr_ray.routing.moments import PackedMoments
from cfr_ray.routing.router import Route


def build(experiment: Experiment) -> Baseline:
    names = experiment.names
    means = np.stack([PackedMoments(experiment.moments(n))["prompt"].mean for n in names], 1)
    prototypes = means / np.linalg.norm(means, axis=0)

    def choose(stage: int, domain: str) -> list[Route]:
        features = experiment.test_features(domain)["prompt"]
        return [route_to(names[i]) for i in (features @ prototypes[:, : stage + 1]).argmax(1)]

    return over_own_experts(experiment, "Cosine prototypes", choose, prototypes.nbytes)
