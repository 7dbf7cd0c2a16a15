"""One LoRA, tuned on each domain in turn, with or without some rows of the earlier ones."""

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import Baseline, Experiment, Training, one_for_each_stage


def build(experiment: Experiment, *, replay: bool = False) -> Baseline:
    names = experiment.names
    experts = [experiment.own_expert(names[0])]
    for stage, name in enumerate(names[1:], 1):
        replayed = buffer.before(experiment, stage) if replay else ()
        experts.append(experiment.train(Training(name, [name], (), replayed, experts[-1])))
    size = experts[-1].size + (buffer.size(experiment) if replay else 0)
    weights = [expert.weights for expert in experts]
    return one_for_each_stage("One LoRA, in turn", weights, experts[-1].seconds, size)
