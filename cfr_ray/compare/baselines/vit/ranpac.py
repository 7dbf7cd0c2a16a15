"""RanPAC: McDonnell et al. 2023, Random Projections and Pre-trained Models for Continual Learning.

Adapters beside the MLPs train on the first domain, and then nothing trains. Features go through a
fixed random projection to 10,000 and a ReLU, and a ridge regression over all classes is solved from
their Gram matrix. Its λ is chosen on a fifth of the new domain's rows.

Departures: the Gram matrix is kept as its triangular factor, which gives the same solution and is
smaller while there are fewer than 10,000 rows. SGD has no momentum.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.compare.baselines.vit.classifier import Rows, Stage
from cfr_ray.compare.baselines.vit.frozen import OnFrozenVit
from cfr_ray.compare.baselines.vit.stages import in_turn
from cfr_ray.config.settings import Settings
from cfr_ray.models.vit import Vit

_PROJECTED, _BOTTLENECK, _SCALE, _FOLDS = 10_000, 64, 0.1, 5
_RIDGES = [10.0**power for power in range(-2, 9)]


class RandomProjection(OnFrozenVit):
    trains_once = summarises = True
    changes = {"train.optimizer": "sgd"}

    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        self.downs = nn.ModuleList(nn.Linear(self.width, _BOTTLENECK) for _ in self.blocks)
        self.ups = nn.ModuleList(nn.Linear(_BOTTLENECK, self.width) for _ in self.blocks)
        for weight in self.ups.parameters():
            nn.init.zeros_(weight)
        fixed = torch.Generator().manual_seed(settings.train.seed)
        self._projection = torch.randn(self.width, _PROJECTED, generator=fixed).to(vit.device)

    def features(self, rows: Rows) -> Tensor:
        with self.beside_the_mlps(lambda n, x: _SCALE * self.ups[n](self.downs[n](x).relu())):
            return self.through_blocks(self.stacked(rows, "tokens"))[:, 0]

    def projected(self, features: Tensor) -> Tensor:
        return (features.float() @ self._projection).relu()

    def scores(self, rows: Rows) -> Tensor:
        if self.training:  # The head serves only to train the adapters.
            return super().scores(rows)
        return (self.projected(self.features(rows)) @ self.kept["weights"])[:, : self.stage.end]

    def summarise(self, batches: Iterable[Rows]) -> None:
        pairs = [(self.features(rows), self.classes(rows)) for rows in batches]
        features, classes = map(torch.cat, zip(*pairs, strict=True))
        targets = one_hot(classes, len(self.stage.names)).float()
        held = (
            torch.randperm(len(classes), generator=torch.Generator().manual_seed(0)) % _FOLDS == 0
        )
        if not held.all():
            self._add(features[~held], targets[~held])
        ridge = _RIDGES[-1]
        if "factor" in self.kept:
            unseen, solutions = self.projected(features[held]), self._solve(_RIDGES)
            errors = [(unseen @ weights - targets[held]).square().sum() for weights in solutions]
            ridge = _RIDGES[int(torch.stack(errors).argmin())]
        self._add(features[held], targets[held])
        (self.kept["weights"],), self.kept["ridge"] = self._solve([ridge]), torch.tensor(ridge)

    def _add(self, features: Tensor, targets: Tensor) -> None:
        """Keep R and Z such that RᵀR is the Gram matrix, and RᵀZ the sums by class."""
        for part, own in zip(features.split(_PROJECTED), targets.split(_PROJECTED), strict=True):
            rows = torch.cat([self.projected(part), own], 1)
            both = torch.cat([self.kept.get("factor", rows[:0]), rows]).double()
            self.kept["factor"] = torch.linalg.qr(both, mode="r").R[:_PROJECTED].float()

    def _solve(self, ridges: list[float]) -> list[Tensor]:
        """W = (RᵀR + λI)⁻¹RᵀZ = Rᵀ(RRᵀ + λI)⁻¹Z, for each λ."""
        factor, sums = self.kept["factor"].double().tensor_split([_PROJECTED], 1)
        values, axes = torch.linalg.eigh(factor @ factor.T)
        duals = (axes @ (axes.T @ sums / (values[:, None].relu() + ridge)) for ridge in ridges)
        return [(factor.T @ dual).float() for dual in duals]


def build(experiment: Experiment) -> Baseline:
    return in_turn(experiment, "RanPAC", RandomProjection)
