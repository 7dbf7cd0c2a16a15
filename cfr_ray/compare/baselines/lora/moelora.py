"""MoELoRA: Chen et al. 2024, CoIN: A Benchmark of Continual Instruction Tuning for Multimodal Large
Language Models.

Each layer's LoRA is cut into 8 experts, which share its rank. A linear gate with a softmax weights
them for each token. The experts and the gates are tuned on each domain in turn.

Departures: the weights are multiplied by the number of experts, and the gates start at zero. It so
begins as the plain LoRA does, and one grid of learning rates suits both.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from cfr_ray.compare.baselines import buffer
from cfr_ray.compare.baselines.base import (
    Baseline,
    Experiment,
    Loaded,
    TrainedExpert,
    Training,
    one_for_each_stage,
    route_to,
)
from cfr_ray.compare.baselines.lora.adapters import Adapter
from cfr_ray.compare.baselines.lora.trainable import ExtendedLora
from cfr_ray.config.settings import RouterSettings, Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.methods.base import Method, TrainingData
from cfr_ray.routing.router import Router

GATES_FILE = "gates.safetensors"
_EXPERTS = 8
Adjust = Callable[[str, Tensor], Tensor]
"""From a layer's name and its gate's weights [..., experts] to those that are used."""


class GatedLora(ExtendedLora):
    def __init__(self, method: Method, settings: Settings, data: TrainingData, *rest: Any) -> None:
        super().__init__(method, settings, data, *rest)
        known = safetensors.torch.load(data.start.read()[GATES_FILE]) if data.start else {}
        self.gates = nn.ParameterList()
        for name, layer in self.layers.items():
            down = layer.lora_A.default
            fresh = torch.zeros(min(_EXPERTS, down.out_features), down.in_features)
            self.gates.append(gate := nn.Parameter(known.get(name, fresh).to(down.weight)))
            down.register_forward_hook(partial(_gate, gate))

    def parameter_groups(self) -> list[dict[str, Any]]:
        gates = {"params": list(self.gates), "lr": self.settings.train.learning_rate}
        return [*super().parameter_groups(), gates]

    def export(self) -> dict[str, Files]:
        gates = {n: g.detach().cpu().clone() for n, g in zip(self.layers, self.gates, strict=True)}
        return {"expert": super().export()["expert"] | {GATES_FILE: safetensors.torch.save(gates)}}


def _gate(gate: Tensor, _: nn.Module, given: tuple[Tensor, ...], low: Tensor) -> Tensor:
    return low * by_rank((given[0] @ gate.T).softmax(-1), low.shape[-1]).mul(len(gate)).to(low)


def by_rank(values: Tensor, rank: int) -> Tensor:
    """From [..., experts] to [..., rank]. The experts take a LoRA's ranks in rotation."""
    experts = values.shape[-1]
    return values.tile(-(-rank // experts))[..., :rank]


def generate(
    model: Loaded,
    files: Files,
    rows: Sequence[Encoded | Sample],
    max_tokens: int | None,
    adjust: Adjust = lambda _, weights: weights,
) -> list[str]:
    """Run the agent's engine, with hooks that add the gated updates."""
    adapter, gates = Adapter.load(files), safetensors.torch.load(files[GATES_FILE])
    backbone = model.engine.runner.backbone  # type: ignore[attr-defined]

    def add(name: str, tensors: Sequence[Tensor], _: Any, given: Any, output: Tensor) -> Tensor:
        gate, down, up = tensors
        weights = by_rank(adjust(name, (given[0] @ gate.T).softmax(-1)), len(down))
        return output + (given[0] @ down.T * weights) @ up.T

    # Under a name of its own, so that the engine shares no cached prompt with another expert.
    projector = Weights(os.urandom(16).hex(), adapter.only(lambda _: False).dump)
    alone = ExpertSet(0, Router((), RouterSettings(), {}), {"gated": projector}, max_tokens)
    requests = [Request(row, alone, route=route_to("gated")) for row in rows]
    with ExitStack() as hooks:
        for name, (down, up) in adapter.layers.items():
            own = gates[name], down, up * adapter.scale * len(gates[name])
            hook = partial(add, name, [each.to(backbone.device, backbone.dtype) for each in own])
            hooks.enter_context(backbone.model.get_submodule(name).register_forward_hook(hook))
        model.engine.run(requests)
    return [request.generation.text if request.generation else "" for request in requests]


def train_stage(
    experiment: Experiment, stage: int, start: TrainedExpert | None, *, replay: bool
) -> TrainedExpert:
    name, replayed = experiment.names[stage], buffer.before(experiment, stage) if replay else ()
    return experiment.train(
        Training(f"{name} gated", [name], (), replayed, start, build=GatedLora, shared=not stage)
    )


def build(experiment: Experiment, *, replay: bool = False) -> Baseline:
    experts: list[TrainedExpert] = []
    for stage in range(len(experiment.names)):
        experts.append(
            train_stage(experiment, stage, experts[-1] if stage else None, replay=replay)
        )
    size = experts[-1].size + (buffer.size(experiment) if replay else 0)
    baseline = one_for_each_stage(
        "MoELoRA", [e.weights for e in experts], experts[-1].seconds, size
    )
    return replace(baseline, answer=partial(_answer, experiment.settings.generate.max_tokens))


def _answer(
    max_tokens: int | None, model: Loaded, expert: Weights, rows: Sequence[Encoded | Sample]
) -> list[str]:
    return generate(model, expert.read(), rows, max_tokens)
