"""Mistral 3: Pixtral's tower, which takes any shape, and a projector that merges by that shape."""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from torch import Tensor, nn
from transformers.utils import is_torchvision_available

from cfr_ray.errors import SettingsError
from cfr_ray.models.families.family import Family, Seen, joined

_PIXTRAL = "transformers.models.pixtral"
_USUAL_SIDE = 1024
"""Its own 1,540 pixels would make 3,000 tokens."""


class Mistral3(Family):
    projectors = ("multi_modal_projector",)
    tiling_switches = ()
    sizes_vary = True

    def processor_class(self, usual: Any) -> Any:
        """It imports one function from the torchvision image processor, which Pillow's has too."""
        if is_torchvision_available():
            return usual
        pillows = import_module(f"{_PIXTRAL}.image_processing_pil_pixtral")
        sys.modules.setdefault(f"{_PIXTRAL}.image_processing_pixtral", pillows)
        return import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor

    def size_options(self, processor: Any, settings: Any) -> dict[str, Any]:
        """`image_size` is the longest side. With `tiling`, it is the model's own."""
        own = processor.image_processor.size["longest_edge"]
        if (settings.image_size or 0) > own:
            raise SettingsError(f"backbone.image_size: {settings.model} takes up to {own} px.")
        side = settings.image_size or (own if settings.tiling else min(own, _USUAL_SIDE))
        return {"size": {"longest_edge": side}}

    def see(self, model: Any, projector: str, images: Sequence[Mapping[str, Tensor]]) -> list[Seen]:
        """One at a time, since the tower's attention would span all of them under a mask."""
        see = super().see
        return [see(model, projector, [each])[0] | {"size": each["image_sizes"]} for each in images]

    def project(self, projector: nn.Module, images: Sequence[Seen]) -> Tensor:
        together = joined(images)
        projected: Tensor = projector(together["patches"], together["size"])
        return projected
