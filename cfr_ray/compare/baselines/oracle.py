"""Each row goes to its own domain's expert, which no router can better."""

from cfr_ray.compare.baselines.base import Baseline, Experiment, all_to, over_own_experts


def build(experiment: Experiment) -> Baseline:
    return over_own_experts(experiment, "Oracle routing", lambda _, rows: all_to(rows, rows.domain))
