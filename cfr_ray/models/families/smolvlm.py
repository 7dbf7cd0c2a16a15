"""SmolVLM and Idefics3: a tower that takes any size, and a pixel shuffle in the projector."""

from typing import Any

from cfr_ray.errors import SettingsError
from cfr_ray.models.families.family import Family


class SmolVlm(Family):
    projectors = ("connector",)
    tiling_switches = ("do_image_splitting",)

    def size_options(self, processor: Any, settings: Any) -> dict[str, Any]:
        size = settings.image_size or processor.image_processor.max_image_size["longest_edge"]
        step = self.config.vision_config.patch_size * self.config.scale_factor
        if size % step:
            raise SettingsError(f"backbone.image_size: must be a multiple of {step}.")
        processor.image_seq_len = (size // step) ** 2
        tile = {"longest_edge": size}
        return {"max_image_size": tile} | ({} if settings.tiling else {"size": tile})
