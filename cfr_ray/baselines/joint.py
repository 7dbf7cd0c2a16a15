"""One LoRA, trained on all domains at once."""

from cfr_ray.baselines.base import Baseline, Experiment, all_to


def build(experiment: Experiment) -> Baseline:
    expert = experiment.train("all jointly", experiment.names)
    key = expert.weights.checksum
    return Baseline(
        "One LoRA, jointly",
        lambda _, name: all_to(experiment, name, key),
        {key: expert.weights},
        expert.seconds,
        expert.size,
        staged=False,
    )
