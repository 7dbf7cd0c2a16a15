"""SEFE: Chen et al. 2025, Superficial and Essential Forgetting Eliminator for Multimodal Continual
Instruction Tuning.

Answer style diversification rewrites some of each domain's rows in other styles, so that no
domain teaches one form of answer. RegLoRA adds a LoRA for each domain on top of the earlier ones.
The largest 2% of each earlier update's elements are its key elements, and the loss gains λ times
the new update's mean magnitude there.

Departures: of the paper's four other styles, which each take 5% of the rows, only yes-or-no and
multiple choice are made. The two that explain an answer need a larger model to write them. Wrong
options are other rows' answers. λ is the authors', and the mean over elements and layers is ours.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from string import ascii_uppercase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfr_ray.compare.baselines.base import Baseline, Experiment, Form, Part, Training
from cfr_ray.compare.baselines.lora.adapters import Adapter
from cfr_ray.compare.baselines.lora.trainable import OnFrozenLoras, stacked
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.data.weights import Weights

WEIGHT, _KEY_SHARE, _SHARE_OF_A_STYLE = 2500.0, 0.02, 0.05
_OPTIONS, _ROWS_FOR_OPTIONS = 4, 256


class RegLora(OnFrozenLoras):
    def __init__(self, earlier: Sequence[Weights], *arguments: Any) -> None:
        super().__init__(earlier, *arguments)
        adapters = [Adapter.load(expert.read()) for expert in earlier]
        self._keys = {
            name: torch.cat([key_elements(*each.layers[name], self.device) for each in adapters])
            for name in self.layers
        }

    def penalty(self, name: str, down: Tensor, up: Tensor, frozen: Any) -> Tensor:
        at_keys = (up @ down).flatten().index_select(0, self._keys[name])
        return at_keys.float().abs().mean() / len(self.layers)


def key_elements(down: Tensor, up: Tensor, device: torch.device) -> Tensor:
    """Their places in the flattened update."""
    sizes = (up.to(device).float() @ down.to(device).float()).abs().flatten()
    return sizes.topk(max(1, int(_KEY_SHARE * len(sizes))), sorted=False).indices.int()


def build(experiment: Experiment, *, replay: bool = False) -> Baseline:
    rows, name = [diversified(experiment, name) for name in experiment.names], experiment.names[0]
    first = experiment.train(Training(f"{name} in several styles", [name], rows[0], shared=True))
    return stacked(experiment, "SEFE", first, RegLora, WEIGHT, rows, replay=replay)


def diversified(experiment: Experiment, domain: str) -> list[Part]:
    rows = experiment.training_rows(domain)
    order = np.random.default_rng(1).permutation(len(rows)).tolist()
    answers = sorted({sample.answers[0] for sample in rows.take(order[:_ROWS_FOR_OPTIONS])})
    count, parts = round(_SHARE_OF_A_STYLE * len(rows)), []
    for style in (yes_or_no, multiple_choice):
        form = Form(style.__name__, partial(_restyled, style, answers))
        parts.append(Part(domain, order[:count], form))
        order = order[count:]
    return [Part(domain, sorted(order)), *(part for part in parts if part.positions)]


def yes_or_no(right: str, wrong: Sequence[str], chance: random.Random) -> tuple[str, str]:
    """What to add to the question, and the new answer."""
    offered = chance.choice([right, *wrong[:1]])
    return f'Is the answer "{offered}"? Answer yes or no.', "Yes" if offered == right else "No"


def multiple_choice(right: str, wrong: Sequence[str], chance: random.Random) -> tuple[str, str]:
    options = [right, *wrong[: _OPTIONS - 1]]
    chance.shuffle(options)
    lines = [f"{letter}. {each}" for letter, each in zip(ascii_uppercase, options, strict=False)]
    return "\n".join([*lines, "Answer with the letter."]), ascii_uppercase[options.index(right)]


def _restyled(style: Any, answers: Sequence[str], domain: str, sample: Sample) -> Sample:
    if sample.uses_tools or sample.raw:
        return sample
    chance = random.Random(f"{domain} {sample.id} {sample.question}")
    wrong = [answer for answer in answers if answer not in sample.answers]
    chance.shuffle(wrong)
    request, answer = style(sample.answers[0], wrong, chance)
    last = Turn.of("user", [*sample.turns[-1].parts, request])
    return replace(sample, turns=(*sample.turns[:-1], last), answers=(answer,))
