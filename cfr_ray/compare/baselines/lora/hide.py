"""HiDe: Guo et al. 2025, HiDe-LLaVA: Hierarchical Decoupling for Continual Instruction Tuning of
Multimodal Large Language Model.

Each domain trains a LoRA of its own. Below the top block, all of their updates are added up. In the
top block they are weighted by softmax(s / 0.1), where s is the row's cosine to a domain's mean
image and mean text feature, averaged.

Departures: the features are the agent's `image` and `text` views, and not CLIP's. The updates BA
are added, where the authors' code adds the As and the Bs apart. Each LoRA has its own projector,
and the nearest domain's is used.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import Baseline, Experiment, HeldOut, derived, over_experts
from cfr_ray.compare.baselines.lora.adapters import read_sum
from cfr_ray.compare.baselines.prototypes import Prototypes
from cfr_ray.data.weights import Files, Weights
from cfr_ray.routing.router import Route

_TEMPERATURE = 0.1


def build(experiment: Experiment, *, replay: bool = False) -> Baseline:
    names, own = experiment.names, buffer.separate_experts(experiment, replay=replay)
    prototypes = Prototypes(experiment, ["image", "text"])
    parts = {name: _part([own[name].weights], top=True) for name in names}
    for stage in range(len(names)):
        for nearest in names[: stage + 1]:  # A sum has the projector of its last LoRA.
            order = sorted(names[: stage + 1], key=nearest.__eq__)
            parts[f"{nearest} {stage}"] = _part([own[name].weights for name in order], top=False)

    def choose(stage: int, rows: HeldOut) -> list[Route]:
        tops = prototypes.shares(stage, rows, _TEMPERATURE)
        return [Route(top | {f"{next(iter(top))} {stage}": 1.0}, {}, 0.0) for top in tops]

    size = prototypes.size + (buffer.size(experiment) if replay else 0)
    return replace(over_experts(own, "HiDe", choose, size), experts=parts)


def _part(experts: Sequence[Weights], *, top: bool) -> Weights:
    return derived("top" if top else "below", experts, partial(_read_part, experts, top))


def _read_part(experts: Sequence[Weights], top: bool) -> Files:
    adapter = read_sum(experts)
    last = max(map(_block, adapter.layers))
    return adapter.only(lambda name: (_block(name) == last) == top).dump()


def _block(layer: str) -> int:
    number = re.search(r"\.(\d+)\.", layer)
    return int(number[1]) if number else -1
