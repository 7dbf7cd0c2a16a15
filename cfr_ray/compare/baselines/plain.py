"""The backbone with no expert."""

from cfr_ray.compare.baselines.base import Baseline, Experiment, all_to


def build(experiment: Experiment) -> Baseline:
    return Baseline("Plain backbone", lambda _, rows: all_to(rows, None), staged=False)
