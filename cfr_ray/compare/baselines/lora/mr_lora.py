"""MR-LoRA: Zhao et al. 2025, MLLM-CL: Continual Learning for Multimodal Large Language Models.

Each domain trains a LoRA of its own. The router is one more LoRA, which reads the question and
each expert's description, and names a letter. After each domain it is tuned on a few kept rows
of every domain so far.

Departures: the prompt is ours, the same as the prompted router's. At each stage the router takes
as many steps as that stage's expert.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from string import ascii_uppercase

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import (
    Baseline,
    Experiment,
    Form,
    TrainedExpert,
    Training,
    over_own_experts,
)
from cfr_ray.compare.baselines.prompted import by_asking, selection_prompt
from cfr_ray.data.sample import Sample


def build(experiment: Experiment) -> Baseline:
    names, routers = experiment.names, dict[int, TrainedExpert]()
    for stage, name in enumerate(names[1:], 1):
        rewrite = partial(_as_selection, names, experiment.descriptions()[: stage + 1])
        rows = buffer.before(experiment, stage + 1, Form(f"selection {stage}", rewrite))
        start, changes = routers.get(stage - 1), {"train.validation": 0}
        training = Training(f"router after {name}", [name], rows, start=start, changes=changes)
        routers[stage] = last = experiment.train(training)
    choose = by_asking(experiment, {stage: router.weights for stage, router in routers.items()})
    baseline = over_own_experts(experiment, "MR-LoRA", choose, last.size + buffer.size(experiment))
    return replace(baseline, seconds=baseline.seconds + last.seconds)


def _as_selection(
    names: Sequence[str], descriptions: Sequence[str], domain: str, sample: Sample
) -> Sample:
    letter = ascii_uppercase[names.index(domain)]
    return replace(selection_prompt(sample, descriptions), answers=(letter,), tools=(), reply=None)
