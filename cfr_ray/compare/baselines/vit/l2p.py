"""L2P: Wang et al. 2022, Learning to Prompt for Continual Learning.

A pool has 10 prompts of 5 tokens, each with a key. An image's query, the frozen ViT's class token,
picks the 5 nearest keys. Their prompts go before the image's tokens, and the head reads the mean
of their outputs. The chosen keys are pulled to the query.

Departures: prompts are picked for each image, where the authors' code takes a batch's vote. The
optional penalty on often-picked prompts is left out, and the keys start short.
"""

import torch
from torch import Tensor, nn

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.compare.baselines.vit.classifier import Rows, Stage
from cfr_ray.compare.baselines.vit.frozen import OnFrozenVit
from cfr_ray.compare.baselines.vit.stages import in_turn
from cfr_ray.config.settings import Settings
from cfr_ray.models.vit import Vit

_POOL, _LENGTH, _PICKED, _PULL = 10, 5, 5, 0.5


class PromptPool(OnFrozenVit):
    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        self.prompts = nn.Parameter(torch.empty(_POOL, _LENGTH, self.width).uniform_(-1, 1))
        self.keys = nn.Parameter(self.new_keys(_POOL))

    def features(self, rows: Rows) -> Tensor:
        picked = self.cosines(rows, self.keys).topk(_PICKED).indices
        tokens = self.stacked(rows, "tokens")
        prompts = self.prompts[picked].flatten(1, 2).to(tokens)
        return self.through_blocks(torch.cat([prompts, tokens], 1))[:, : prompts.shape[1]].mean(1)

    def penalty(self, rows: Rows) -> Tensor:
        return _PULL * (1 - self.cosines(rows, self.keys).topk(_PICKED).values).sum()


def build(experiment: Experiment) -> Baseline:
    return in_turn(experiment, "L2P", PromptPool)
