"""LEAR as a `Method`."""

import torch
import transformers

from cfr_ray.data.sample import Sample
from cfr_ray.errors import InputError, SettingsError
from cfr_ray.hardware import inference_bytes, inference_dtype
from cfr_ray.hub import pretrained
from cfr_ray.lear.backbone import Vit
from cfr_ray.lear.runner import LearRunner, inspect_sample
from cfr_ray.lear.trainee import LearTrainee
from cfr_ray.method import Files, Lesson, Runner, Trainee
from cfr_ray.settings import Settings


class Lear:
    classifies = True
    sequential = True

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

    def check_adapter(self, files: Files) -> None:
        raise InputError("--adapter is for method cf-router: LEAR's experts are not adapters.")

    def image_bytes(self, *, on_gpu: bool) -> int:
        backbone, config = self._settings.backbone, self._config
        patches = ((backbone.image_size or config.image_size) // config.patch_size) ** 2
        numbers: int = (1 + patches + self._settings.lear.taps) * config.hidden_size
        return numbers * inference_bytes(backbone.dtype, on_gpu=on_gpu)

    def runner(self, device: torch.device) -> Runner:
        dtype = inference_dtype(self._settings.backbone.dtype, device)
        return LearRunner(self._settings, Vit(self._settings, device, dtype))

    def trainee(self, lesson: Lesson, device: torch.device, dtype: torch.dtype) -> Trainee:
        return LearTrainee(self._settings, lesson, Vit(self._settings, device, dtype))
