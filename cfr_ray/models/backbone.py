"""The frozen model, with its vision tower, projector and language model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cfr_ray.errors import SettingsError
from cfr_ray.models.families.family import Seen, family_of
from cfr_ray.models.language_model import LanguageModel


@dataclass(frozen=True)
class Pixels:
    ids: list[int]
    """The tokens that stand for the image in a prompt."""
    inputs: dict[str, Tensor]


class Backbone:
    def __init__(self, name: str, model: Any) -> None:
        self.name, self.device, self.dtype = name, model.device, model.dtype
        self.model, self.family = model.requires_grad_(False).eval(), family_of(model.config)
        self._names = {module: name for name, module in self.model.named_modules()}
        found = [*filter(self.family.is_projector, self._names.values())]
        sees = hasattr(model.config, "vision_config")
        self.projector_name: str | None = found[0] if sees and len(found) == 1 else None

    def language_model(self) -> LanguageModel:
        projector = self.model.get_submodule(self.projector_name) if self.projector_name else None
        return LanguageModel(self.model, self.family, projector)

    def linear_layers(self) -> dict[str, nn.Module]:
        """The language model's linear layers by full name. Bare names match the vision tower."""
        if not (layers := linear_layers(self.model)):
            raise self.unsupported("it has no linear layers to put a LoRA on")
        return layers

    @torch.no_grad()
    def see(self, images: Sequence[Pixels]) -> list[Seen]:
        placed = [self.place(image.inputs) for image in images]
        return self.family.see(self.model, str(self.projector_name), placed)

    @cached_property
    def tokens_per_patch(self) -> float:
        """The vision tower's work on a patch, against the language model's on a token."""

        def size(part: nn.Module) -> int:
            layers = (each for each in part.modules() if isinstance(each, nn.Linear))
            return sum(layer.in_features * layer.out_features for layer in layers)

        return size(self.model.base_model) / size(self.model.get_decoder()) - 1

    def place(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            key: value.to(self.device, self.dtype if value.is_floating_point() else None)
            for key, value in inputs.items()
        }

    def unsupported(self, reason: str) -> SettingsError:
        return SettingsError(f"backbone.model: {self.name} is not supported, because {reason}.")


def linear_layers(model: Any) -> dict[str, nn.Module]:
    """Without a Mamba layer's output, whose kernels read the weight and never call the layer."""
    own = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return {
        name: layer
        for name, layer in model.named_modules()
        if layer in own
        and isinstance(layer, nn.Linear | Conv1D)
        and not name.endswith(("mixer.out_proj", "mamba.out_proj"))
    }
