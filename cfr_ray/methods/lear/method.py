"""LEAR as a `Method`."""

from collections.abc import Mapping

import torch
import transformers

from cfr_ray.config.settings import Settings
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files
from cfr_ray.errors import SettingsError
from cfr_ray.inference.runner import Runner
from cfr_ray.methods.base import Method, TrainingData
from cfr_ray.methods.lear.merging import merged_expert
from cfr_ray.methods.lear.runner import LearRunner, inspect_sample
from cfr_ray.methods.lear.trainable import TrainableLear
from cfr_ray.models.hardware import inference_dtype
from cfr_ray.models.hub import pretrained
from cfr_ray.models.vit import Vit
from cfr_ray.training.trainable import TrainableModel


class Lear(Method):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._config = config = pretrained(transformers.AutoConfig, settings.backbone)
        if not hasattr(config, "patch_size") or not hasattr(config, "num_hidden_layers"):
            raise SettingsError(f"backbone.model: {settings.backbone.model} is no ViT.")
        if settings.lear.blocks > config.num_hidden_layers:
            raise SettingsError(f"lear.blocks: the model has only {config.num_hidden_layers}.")
        if (settings.backbone.image_size or 0) % config.patch_size:
            raise SettingsError(f"backbone.image_size: must be a multiple of {config.patch_size}.")

    def inspect(self, sample: Sample, *, answers: bool) -> None:
        inspect_sample(sample)

    def merge(self, experts: Mapping[str, Files]) -> Files:
        return merged_expert(experts)

    def image_bytes(self, device: torch.device) -> int:
        backbone, config = self._settings.backbone, self._config
        patches = ((backbone.image_size or config.image_size) // config.patch_size) ** 2
        numbers: int = (1 + patches + self._settings.lear.taps) * config.hidden_size
        return numbers * inference_dtype(backbone.dtype, device).itemsize

    def runner(self, device: torch.device) -> Runner:
        dtype = inference_dtype(self._settings.backbone.dtype, device)
        return LearRunner(self._settings, Vit(self._settings, device, dtype))

    def trainable(
        self, settings: Settings, data: TrainingData, device: torch.device, dtype: torch.dtype
    ) -> TrainableModel:
        return TrainableLear(settings, data, Vit(settings, device, dtype))
