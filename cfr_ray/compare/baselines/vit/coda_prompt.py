"""CODA-Prompt: Smith et al. 2023, COntinual Decomposed Attention-based Prompting for
Rehearsal-Free Continual Learning.

In each of the first five blocks, an image's prefix is a weighted sum of 100 components, which are
shared out among the domains. A component's weight is cos(q ⊙ A, K), from the image's query q and
the component's attention vector and key, so the classes' loss trains all three. Earlier domains'
components are frozen, and a penalty keeps the components, keys and attention vectors orthogonal.

Departure: the penalty is the mean of the squares of BBᵀ − I, as in the authors' code.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.compare.baselines.vit.classifier import Rows, Stage
from cfr_ray.compare.baselines.vit.frozen import OnFrozenVit
from cfr_ray.compare.baselines.vit.stages import in_turn
from cfr_ray.config.settings import Settings
from cfr_ray.models.vit import Vit

_COMPONENTS, _LENGTH, _BLOCKS, _ORTHOGONALITY = 100, 8, 5, 0.1


class CodaPrompt(OnFrozenVit):
    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        self.prompts = self._orthogonal(_LENGTH * self.width)
        self.keys, self.attention = self._orthogonal(self.width), self._orthogonal(self.width)

    def _orthogonal(self, size: int) -> nn.ParameterList:
        """For each domain, [its components, blocks, size]."""
        domains = len(self.stage.classes)
        shape = _COMPONENTS // domains * domains, size
        blocks = [nn.init.orthogonal_(torch.empty(shape)) for _ in self.blocks[:_BLOCKS]]
        parts = iter(torch.stack(blocks, 1).chunk(domains))
        return self.per_domain(lambda: next(parts).clone())

    def _components(self) -> list[Tensor]:
        """The prompts, keys and attention vectors so far, each [blocks, components, size]."""
        parts = self.prompts, self.keys, self.attention
        return [self.so_far(each).flatten(0, 1).transpose(0, 1) for each in parts]

    def features(self, rows: Rows) -> Tensor:
        queries, prefixes = self.stacked(rows, "query")[:, None], {}
        for block, (prompts, keys, attention) in enumerate(zip(*self._components(), strict=True)):
            weights = cosine_similarity(queries * attention, keys[None], dim=2).to(prompts)
            prefixes[block] = (weights @ prompts).view(len(rows), 2, -1, self.width)
        with self.prefixed(prefixes):
            return self.through_blocks(self.stacked(rows, "tokens"))[:, 0]

    def penalty(self, rows: Rows) -> Tensor:
        products = torch.cat([(each @ each.mT).float() for each in self._components()])
        errors = products - torch.eye(products.shape[1], device=products.device)
        return _ORTHOGONALITY * len(rows) * errors.square().mean((1, 2)).sum()


def build(experiment: Experiment) -> Baseline:
    return in_turn(experiment, "CODA-Prompt", CodaPrompt)
