"""MoE-Adapters: Yu et al. 2024, Boosting Continual Learning of Vision-Language Models via
Mixture-of-Experts Adapters.

Beside every block's MLP stand bottleneck adapters, two for each domain. Each domain has a router,
which mixes the top two for an image from its class token. After a domain, the two that it used most
are frozen, and later domains may still use them. An autoencoder for each domain picks the router.

Departures: the backbone is the agent's ViT and not CLIP. So a linear head takes the text encoder's
place, and no image falls back to zero-shot. The autoencoders are linear, on the frozen class token,
and solved in closed form. The gates have no noise.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.compare.baselines.vit.classifier import Rows, Stage
from cfr_ray.compare.baselines.vit.frozen import OnFrozenVit
from cfr_ray.compare.baselines.vit.stages import in_turn
from cfr_ray.config.settings import Settings
from cfr_ray.models.vit import Vit

_MIXED, _BOTTLENECK, _SCALE, _CODE = 2, 64, 0.1, 16


class MixedAdapters(OnFrozenVit):
    summarises = True
    # Decay would move the frozen adapters, which share their tensors with the others.
    changes = {**OnFrozenVit.changes, "train.weight_decay": 0}

    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        blocks, count, width = len(self.blocks), _MIXED * len(stage.classes), self.width
        downs = torch.randn(blocks, count, width, _BOTTLENECK) / width**0.5
        self.downs = nn.ParameterList(each.clone() for each in downs)
        self.ups = nn.ParameterList(torch.zeros(count, _BOTTLENECK, width) for _ in downs)
        self.routers = self.per_domain(lambda: 0.02 * torch.randn(blocks, width, count))
        self.is_frozen = nn.Buffer(torch.zeros(blocks, count, dtype=torch.bool))
        self._uses = torch.zeros(blocks, count, device=vit.device)

    def features(self, rows: Rows) -> Tensor:
        routers = self.so_far(self.routers)[self.domains(rows)]
        with self.beside_the_mlps(partial(self._adapt, routers)):
            return self.through_blocks(self.stacked(rows, "tokens"))[:, 0]

    def scores(self, rows: Rows) -> Tensor:
        """Only for the classes of the domain that was picked."""
        sizes = torch.tensor([*map(len, self.stage.classes[: self.stage.number + 1])])
        owners = torch.repeat_interleave(sizes).to(self.vit.device)
        return super().scores(rows).masked_fill(owners != self.domains(rows)[:, None], -torch.inf)

    def domains(self, rows: Rows) -> Tensor:
        if self.training:
            return torch.full((len(rows),), self.stage.number, device=self.vit.device)
        errors, queries = [], self.stacked(rows, "query").float()
        for number in range(self.stage.number + 1):
            centred, axes = queries - self.kept[f"mean.{number}"], self.kept[f"axes.{number}"]
            errors.append((centred - centred @ axes @ axes.T).square().sum(1))
        return torch.stack(errors).argmin(0)

    def summarise(self, batches: Iterable[Rows]) -> None:
        seen = []
        for rows in batches:
            self.features(rows)  # It counts the adapters' uses.
            seen.append(self.stacked(rows, "query").float())
        self.is_frozen.scatter_(1, self._uses.topk(_MIXED).indices, True)
        queries, number = torch.cat(seen), self.stage.number
        self.kept[f"mean.{number}"] = mean = queries.mean(0)
        axes = torch.linalg.eigh((queries - mean).T @ (queries - mean)).eigenvectors
        self.kept[f"axes.{number}"] = axes[:, -min(_CODE, self.width // 4) :]

    def _adapt(self, routers: Tensor, block: int, tokens: Tensor) -> Tensor:
        scores, chosen = (tokens[:, :1] @ routers[:, block])[:, 0].topk(_MIXED)
        self._uses[block] += chosen.flatten().bincount(minlength=self._uses.shape[1])
        frozen = self.is_frozen[block, :, None, None]
        down, up = (
            torch.where(frozen, each[block].detach(), each[block])[chosen]
            for each in (self.downs, self.ups)
        )
        outputs = (tokens[:, None] @ down).relu() @ up
        mixed: Tensor = (scores.softmax(1)[..., None, None] * outputs).sum(1)
        return _SCALE * mixed.to(outputs)


def build(experiment: Experiment) -> Baseline:
    return in_turn(experiment, "MoE-Adapters", MixedAdapters)
