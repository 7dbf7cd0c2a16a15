"""The agent's own trainable LoRA, for a baseline to add to."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import (
    Baseline,
    Experiment,
    Part,
    TrainedExpert,
    Training,
    one_for_each_stage,
    size_of,
)
from cfr_ray.compare.baselines.lora.adapters import Adapter, read_sum, sum_of
from cfr_ray.config.settings import Settings, TrainSettings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.methods.base import Method, TrainingData
from cfr_ray.models.language_model import Row
from cfr_ray.models.memory import PassMemory
from cfr_ray.models.peft_files import in_projector
from cfr_ray.training.trainable import TrainableModel


class ExtendedLora(nn.Module, TrainableModel):
    def __init__(
        self,
        method: Method,
        settings: Settings,
        data: TrainingData,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        lora: Any = method.trainable(settings, data, device, dtype)
        self.layers = {n: m for n, m in lora.adapted_layers().items() if not in_projector(n)}
        self.lora = lora
        self.settings, self.device = settings, device

    def forward(self, rows: Sequence[Row]) -> Tensor:
        loss: Tensor = self.lora(rows)
        return loss

    def encode(self, samples: Sequence[Sample]) -> list[Encoded]:
        rows: list[Encoded] = self.lora.encode(samples)
        return rows

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = self.lora.parameter_groups()
        return groups

    def pass_memory(self) -> PassMemory | None:
        memory: PassMemory | None = self.lora.pass_memory()
        return memory

    def before_training(self, settings: TrainSettings, tokens: int) -> None:
        # A baseline hooks into each layer, so each would need a compilation of its own.
        self.lora.before_training(settings.model_copy(update={"compile": False}), tokens)

    def export(self) -> dict[str, Files]:
        weights: dict[str, Files] = self.lora.export()
        return weights


class OnFrozenLoras(ExtendedLora):
    """A fresh LoRA on top of earlier ones, which are frozen, and a penalty that reads both."""

    def __init__(self, earlier: Sequence[Weights], weight: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.weight, old = weight, read_sum(earlier)
        # With the last stage's seed, it would start in the very subspace that that one did.
        torch.manual_seed(self.settings.train.seed + len(earlier))
        self.frozen = nn.ModuleList(_Frozen(old, name) for name in self.layers).to(self.device)
        for layer, frozen in zip(self.layers.values(), self.frozen, strict=True):
            layer.reset_lora_parameters("default", True)
            layer.register_forward_hook(partial(_add, frozen))

    def penalty(self, name: str, down: Tensor, up: Tensor, frozen: Any) -> Tensor:
        """Of one layer, from its new A and B. `frozen` has the earlier ones as `down` and `up`."""
        raise NotImplementedError

    def forward(self, rows: Sequence[Row]) -> Tensor:
        loss = super().forward(rows)
        if not self.training:
            return loss
        penalties = [
            self.penalty(name, layer.lora_A.default.weight, layer.lora_B.default.weight, frozen)
            for (name, layer), frozen in zip(self.layers.items(), self.frozen, strict=True)
        ]
        # The loop divides by the step's targets, so over its passes this counts once.
        targets = sum(int(row["learned"].sum()) for row in rows)
        return loss + self.weight * targets * torch.stack(penalties).sum()


class _Frozen(nn.Module):
    def __init__(self, adapter: Adapter, name: str) -> None:
        super().__init__()
        down, up = adapter.layers[name]
        self.down = nn.Buffer(down, persistent=False)
        self.up = nn.Buffer(up * adapter.scale, persistent=False)


def _add(frozen: Any, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
    x = given[0]
    update: Tensor = x @ frozen.down.T.to(x.dtype) @ frozen.up.T.to(x.dtype)
    return output + update.to(output.dtype)


def stacked(
    experiment: Experiment,
    title: str,
    first: TrainedExpert,
    kind: type[OnFrozenLoras],
    weight: float,
    rows: Sequence[Sequence[Part]],
    *,
    replay: bool,
) -> Baseline:
    """Each later stage adds a LoRA from its `rows`, and the sum of all so far answers."""
    experts = [first]
    for stage, name in enumerate(experiment.names[1:], 1):
        replayed = buffer.before(experiment, stage) if replay else ()
        build = partial(kind, [expert.weights for expert in experts], weight)
        # It starts from the last one for the sake of the projector, which goes on training.
        training = Training(name, [name], rows[stage], replayed, experts[-1], build=build)
        experts.append(experiment.train(training))
    sums = [sum_of([each.weights for each in experts[: n + 1]]) for n in range(len(experts))]
    size = size_of(sums[-1].read()) + (buffer.size(experiment) if replay else 0)
    return one_for_each_stage(title, sums, experts[-1].seconds, size)
