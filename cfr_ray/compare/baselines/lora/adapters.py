"""Taking PEFT adapters apart, and putting them together."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from cfr_ray.compare.baselines.base import derived
from cfr_ray.data.weights import Files, Weights
from cfr_ray.models.peft_files import (
    CONFIG_FILE,
    DOWN,
    PREFIX,
    UP,
    WEIGHTS_FILE,
    in_projector,
    scale_of,
)


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    layers: dict[str, tuple[Tensor, Tensor]]
    """For each layer of the language model, A [rank, in] and B [out, rank]."""
    projector: dict[str, Tensor]
    """As they are stored."""

    @classmethod
    def load(cls, files: Files) -> "Adapter":
        tensors = safetensors.torch.load(files[WEIGHTS_FILE])
        projector = {key: each for key, each in tensors.items() if in_projector(key)}
        keys = [k.removesuffix(DOWN) for k in tensors if k.endswith(DOWN) and k not in projector]
        layers = {k.removeprefix(PREFIX): (tensors[k + DOWN], tensors[k + UP]) for k in keys}
        return cls(json.loads(files[CONFIG_FILE]), dict(sorted(layers.items())), projector)

    @classmethod
    def summed(cls, adapters: Sequence["Adapter"]) -> "Adapter":
        """The sum of updates that have one scale, with the last one's projector."""
        last = adapters[-1]
        layers = {}
        for name in last.layers:
            downs, ups = zip(*(each.layers[name] for each in adapters), strict=True)
            layers[name] = torch.cat(downs), torch.cat(ups, 1)
        sizes = {key: sum(each.config[key] for each in adapters) for key in ("r", "lora_alpha")}
        return cls(last.config | sizes, layers, last.projector)

    @property
    def scale(self) -> float:
        return scale_of(self.config)

    def only(self, wanted: Callable[[str], bool]) -> "Adapter":
        return replace(self, layers={n: pair for n, pair in self.layers.items() if wanted(n)})

    def dump(self) -> Files:
        tensors = dict(self.projector)
        for name, (down, up) in self.layers.items():
            tensors |= {PREFIX + name + DOWN: down, PREFIX + name + UP: up}
        config = json.dumps(self.config, sort_keys=True).encode()
        return {CONFIG_FILE: config, WEIGHTS_FILE: safetensors.torch.save(tensors)}


def read_sum(experts: Sequence[Weights]) -> Adapter:
    return Adapter.summed([Adapter.load(expert.read()) for expert in experts])


def sum_of(experts: Sequence[Weights]) -> Weights:
    return experts[0] if len(experts) == 1 else derived("sum", experts, partial(_dump_sum, experts))


def _dump_sum(experts: Sequence[Weights]) -> Files:
    return read_sum(experts).dump()
