"""One LoRA, trained on all domains at once."""

from cfr_ray.compare.baselines.base import Baseline, Experiment, Training, all_to


def build(experiment: Experiment) -> Baseline:
    expert = experiment.train(Training("all domains", experiment.names))
    return Baseline(
        "One LoRA, jointly",
        lambda _, rows: all_to(rows, "joint"),
        {"joint": expert.weights},
        expert.seconds,
        expert.size,
        staged=False,
    )
