"""Gemma, and Gemma 3 without images: logits that may be capped."""

import torch
from torch import Tensor

from cfr_ray.models.families.family import Family


class Gemma(Family):
    def logits(self, raw: Tensor) -> Tensor:
        cap = getattr(self.config, "final_logit_softcapping", None)
        return torch.tanh(raw / cap) * cap if cap else raw
