"""CF-Router as a `Method`."""

import torch

from cfr_ray.data.sample import Sample
from cfr_ray.hardware import inference_bytes, inference_dtype
from cfr_ray.hub import pretrained
from cfr_ray.method import Files, Lesson, Runner, Trainee
from cfr_ray.settings import Settings
from cfr_ray.vlm.adapter_check import check_adapter
from cfr_ray.vlm.backbone import Backbone
from cfr_ray.vlm.prompts import Prompter
from cfr_ray.vlm.runner import VlmRunner


class CfRouter:
    classifies = False
    sequential = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._prompter = Prompter(settings.backbone)

    def inspect(self, sample: Sample, *, answers: bool) -> None:
        self._prompter.inspect(sample, answers=answers)

    def check_adapter(self, files: Files) -> None:
        check_adapter(files, self._prompter)

    def image_bytes(self, *, on_gpu: bool) -> int:
        vision = self._prompter.config.vision_config
        patch = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
        pixels = max(each.inputs["pixel_values"].numel() for each in self._prompter.largest_images)
        numbers: int = pixels // (3 * patch**2) * vision.hidden_size
        return numbers * inference_bytes(self._settings.backbone.dtype, on_gpu=on_gpu)

    def runner(self, device: torch.device) -> Runner:
        dtype = inference_dtype(self._settings.backbone.dtype, device)
        return VlmRunner(self._settings, self._prompter, self._backbone(device, dtype))

    def trainee(self, lesson: Lesson, device: torch.device, dtype: torch.dtype) -> Trainee:
        from cfr_ray.vlm.trainee import LoraTrainee  # Only training pays for importing PEFT.

        return LoraTrainee(self._settings, lesson, self._prompter, self._backbone(device, dtype))

    def _backbone(self, device: torch.device, dtype: torch.dtype) -> Backbone:
        model = pretrained(self._prompter.model_class, self._settings.backbone, dtype=dtype)
        return Backbone(self._settings.backbone.model, model.to(device))
