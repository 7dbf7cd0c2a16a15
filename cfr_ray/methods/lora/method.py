"""CF-Router as a `Method`."""

import logging
import math
from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import nn

from cfr_ray.config.settings import Settings
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files
from cfr_ray.methods.base import Method, Resolution, TrainingData
from cfr_ray.methods.lora.adapter_import import import_adapter
from cfr_ray.methods.lora.merging import merged_adapter
from cfr_ray.methods.lora.runner import LoraRunner
from cfr_ray.methods.lora.whole_runner import WholeRunner
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.hardware import free_bytes, inference_dtype
from cfr_ray.models.loading import ModelLoader
from cfr_ray.models.memory import Footprint
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.models.quantizing import import_bitsandbytes
from cfr_ray.training.sharding import is_sharded, load_sharded
from cfr_ray.training.trainable import TrainableModel


class LoraMethod(Method):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._prompter = prompter = Prompter(settings.backbone)
        self._loader = ModelLoader(prompter.model_class, prompter.config, settings.backbone)
        self._kept: Backbone | None = None

    @property
    def notice(self) -> str | None:
        """What a user should know of how the backbone is run."""
        if self._prompter.family.runs_apart:
            return None
        return (
            f"{self._settings.backbone.model} ({self._prompter.config.model_type}) takes the "
            "slower general path: its own forward and generate, one row at a time."
        )

    def inspect(self, sample: Sample, *, answers: bool) -> None:
        self._prompter.inspect(sample, answers=answers)

    def import_adapter(self, files: Files) -> tuple[Files, list[str]]:
        return import_adapter(files, self._prompter)

    def merge(self, experts: Mapping[str, Files]) -> Files:
        return merged_adapter(experts)

    def image_bytes(self, device: torch.device) -> int:
        family, largest = self._prompter.family, self._prompter.largest_images
        if not family.runs_apart:  # It keeps the pixels themselves.
            return max(sum(part.nbytes for part in each.inputs.values()) for each in largest)
        numbers = max(family.numbers(each.inputs) for each in largest)
        return numbers * self._answering_dtype(device).itemsize

    @property
    def resolution(self) -> Resolution | None:
        prompter, backbone = self._prompter, self._settings.backbone
        shown = [each.inputs.get("pixel_values") for each in prompter.largest_images]
        pixels = max(0 if values is None else values.numel() // 3 for values in shown)
        own_size = getattr(prompter.config.vision_config, "image_size", None)
        can_tile = not prompter.image_options.keys().isdisjoint(prompter.family.tiling_switches)
        more = "backbone.model=ANOTHER_MODEL"
        if backbone.image_size and backbone.image_size != own_size:
            more = "backbone.image_size=null"
        elif can_tile and not backbone.tiling:
            more = "backbone.tiling=true"
        return Resolution(pixels, more) if pixels else None

    def footprint(self, device: torch.device) -> Footprint:
        return self._loader.footprint(device)

    def runner(self, device: torch.device) -> LoraRunner | WholeRunner:
        self.footprint(device).require_room(self._settings)
        if self.notice:
            logging.getLogger("cfr_ray").warning(self.notice)
        backbone = self._backbone(device, self._answering_dtype(device))
        kind = LoraRunner if self._prompter.family.runs_apart else WholeRunner
        return kind(self._settings, self._prompter, backbone)

    def trainable(
        self, settings: Settings, data: TrainingData, device: torch.device, dtype: torch.dtype
    ) -> TrainableModel:
        from cfr_ray.methods.lora.trainable import TrainableLora  # Only training imports PEFT.

        import_bitsandbytes()
        dtype = self._loader.safe_dtype(dtype, settings.train.dtype)
        free = free_bytes(device) if device.type == "cuda" else math.inf
        memory = self.footprint(device).for_passes(settings, data.has_images, free)
        kept, self._kept = self._kept, None
        if is_sharded(settings.train):
            model = load_sharded(self._loader, settings.train, device, dtype)
            backbone = Backbone(settings.backbone.model, model)
            return TrainableLora(settings, data, self._prompter, backbone, memory)
        backbone = kept if kept and kept.dtype == dtype else self._backbone(device, dtype)
        # A GPU's memory is needed between trainings, and quantised layers cannot share weights.
        if device.type == "cpu" and not settings.backbone.quantize:
            self._kept, backbone = backbone, _with_the_same_weights(backbone)
        return TrainableLora(settings, data, self._prompter, backbone, memory)

    def _backbone(self, device: torch.device, dtype: torch.dtype) -> Backbone:
        return Backbone(self._settings.backbone.model, self._loader.load(device, dtype))

    def _answering_dtype(self, device: torch.device) -> torch.dtype:
        setting = self._settings.backbone.dtype
        return self._loader.safe_dtype(inference_dtype(setting, device), setting)


def _with_the_same_weights(backbone: Backbone) -> Backbone:
    """A copy for PEFT to rewire, which shares the frozen weights' memory."""
    shared = {id(p): nn.Parameter(p.data, False) for p in backbone.model.parameters()}
    return Backbone(backbone.name, deepcopy(backbone.model, shared))
