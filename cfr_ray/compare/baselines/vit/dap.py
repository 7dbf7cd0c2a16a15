"""DAP: Jung et al. 2023, Generating Instance-level Prompts for Rehearsal-free Continual Learning.

There is no pool. In every block, a generator makes 10 prompts from the image's own tokens: a layer
norm, a linear map across the tokens, and then a scale and a shift from its domain's embedding. The
key nearest to the image's query picks that embedding. The map is frozen after the first domain.

Departures: the embedding is picked for each image, where the authors' code takes a batch's vote,
which gives the domain away. Adam keeps its usual betas, and the keys start short.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.compare.baselines.vit.classifier import Rows, Stage
from cfr_ray.compare.baselines.vit.frozen import WithDomainKeys
from cfr_ray.compare.baselines.vit.stages import in_turn
from cfr_ray.config.settings import Settings
from cfr_ray.models.vit import Vit

_PROMPTS, _EMBEDDING = 10, 16


class Generator(nn.Module):
    def __init__(self, tokens: int, width: int, *, is_first: bool) -> None:
        super().__init__()
        self.norm, self.modulation = nn.LayerNorm(width), nn.Linear(_EMBEDDING, 2 * width)
        self.across = nn.Linear(tokens, _PROMPTS).requires_grad_(is_first)
        nn.init.zeros_(self.across.weight)
        nn.init.zeros_(self.across.bias)

    def forward(self, tokens: Tensor, embeddings: Tensor) -> Tensor:
        """[rows, prompts, width]."""
        halves = self.modulation(embeddings)[:, None].chunk(2, 2)
        scale, shift = (normalize(half, dim=2) for half in halves)
        prompts: Tensor = scale * self.across(self.norm(tokens).mT).mT + shift
        return prompts.to(tokens)


class GeneratedPrompts(WithDomainKeys):
    pull = 0.1

    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        blank = torch.zeros(1, 3, vit.size, vit.size, device=vit.device, dtype=vit.dtype)
        tokens = vit.model.embeddings(blank, **vit.options).shape[1]
        self.embeddings = self.per_domain(lambda: torch.randn(_EMBEDDING))
        self.generators = nn.ModuleList(
            Generator(tokens, self.width, is_first=not stage.number) for _ in self.blocks
        )

    def features(self, rows: Rows) -> Tensor:
        tokens = self.stacked(rows, "tokens")
        embeddings = self.so_far(self.embeddings)[self.domains(rows)]
        for block, generator in zip(self.blocks, self.generators, strict=True):
            tokens = block(torch.cat([tokens, generator(tokens, embeddings)], 1))[:, :-_PROMPTS]
        features: Tensor = self.vit.top.norm(tokens)[:, 0]
        return features


def build(experiment: Experiment) -> Baseline:
    return in_turn(experiment, "DAP", GeneratedPrompts)
