"""Qwen3-VL: as Qwen2.5-VL, and features from within the tower are added to the first layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cfr_ray.models.families.family import Seen
from cfr_ray.models.families.qwen2_5_vl import Qwen25Vl


class Qwen3Vl(Qwen25Vl):
    def also_seen(self, output: Any, index: int) -> Seen:
        """Their own mergers count as part of the frozen tower."""
        layers = [each[index] for each in output.deepstack_features]
        return {"deep": torch.stack(layers, 1)} if layers else {}

    def numbers(self, inputs: Mapping[str, Tensor]) -> int:
        vision = self.config.vision_config
        per_token: int = len(vision.deepstack_visual_indexes) * vision.out_hidden_size
        tokens: int = self.patches(inputs) // vision.spatial_merge_size**2
        return super().numbers(inputs) + tokens * per_token
