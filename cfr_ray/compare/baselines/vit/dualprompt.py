"""DualPrompt: Wang et al. 2022, Complementary Prompting for Rehearsal-free Continual Learning.

A general prompt, which all domains train, is a prefix of the keys and values in the first two
blocks. Each domain has an expert prompt for the next three, and a key. The key nearest to an
image's query picks its expert prompt. A new expert prompt starts from the last, as in the code.

Departures: prompts are picked for each image, where the authors' code takes a batch's vote, and the
keys start short.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.compare.baselines.vit.classifier import Rows, Stage
from cfr_ray.compare.baselines.vit.frozen import WithDomainKeys
from cfr_ray.compare.baselines.vit.stages import in_turn
from cfr_ray.config.settings import Settings
from cfr_ray.models.vit import Vit

_GENERAL, _EXPERT = (2, 2, 5), (3, 2, 20)
"""Blocks, keys and values, and length."""


class DualPrompt(WithDomainKeys):
    pull = 1.0

    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        self.general = nn.Parameter(torch.empty(*_GENERAL, self.width).uniform_(-1, 1))
        self.experts = self.per_domain(lambda: torch.empty(*_EXPERT, self.width).uniform_(-1, 1))

    def begin(self, replayed: Iterable[Rows]) -> None:
        if number := self.stage.number:
            self.experts[number].copy_(self.experts[number - 1])

    def features(self, rows: Rows) -> Tensor:
        general = self.general.expand(len(rows), *self.general.shape)
        experts = self.so_far(self.experts)[self.domains(rows)]
        prefixes = [*general.unbind(1), *experts.unbind(1)][: len(self.blocks)]
        with self.prefixed(dict(enumerate(prefixes))):
            return self.through_blocks(self.stacked(rows, "tokens"))[:, 0]


def build(experiment: Experiment) -> Baseline:
    return in_turn(experiment, "DualPrompt", DualPrompt)
