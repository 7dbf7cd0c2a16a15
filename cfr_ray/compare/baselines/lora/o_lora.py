"""O-LoRA: Wang et al. 2023, Orthogonal Subspace Learning for Language Model Continual Learning.

Each domain adds a LoRA, and the earlier ones stay frozen and active. The loss gains
λ Σᵢ ‖Aᵢ Aᵀ‖², which keeps the new input subspace orthogonal to each earlier one.

Departures: every linear layer is adapted, as for the other methods here, and not only queries and
values. The squares are the paper's, where the authors' code takes absolute values.
"""

from typing import Any

from torch import Tensor

from cfr_ray.compare.baselines.base import Baseline, Experiment, Part
from cfr_ray.compare.baselines.lora.trainable import OnFrozenLoras, stacked

WEIGHT = 0.5


class OrthogonalLora(OnFrozenLoras):
    def penalty(self, name: str, down: Tensor, up: Tensor, frozen: Any) -> Tensor:
        overlap: Tensor = frozen.down.float() @ down.float().T
        return overlap.float().square().sum()


def build(experiment: Experiment, *, replay: bool = False) -> Baseline:
    first, rows = experiment.own_expert(experiment.names[0]), [[Part(n)] for n in experiment.names]
    return stacked(experiment, "O-LoRA", first, OrthogonalLora, WEIGHT, rows, replay=replay)
