"""Qwen3.5: Qwen-VL's images and Qwen3's template. Its linear attention takes the general path."""

from cfr_ray.models.families.qwen2_5_vl import Qwen25Vl
from cfr_ray.models.families.qwen3 import Qwen3


class Qwen35(Qwen25Vl):
    template_options = Qwen3.template_options
