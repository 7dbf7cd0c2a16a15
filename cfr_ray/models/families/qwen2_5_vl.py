"""Qwen2.5-VL: images of any shape, a projector within the tower, and positions on three axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cfr_ray.models.families.family import Family, Seen, joined

_USUAL_SIDE = 896
"""Its own limit of over 12 million pixels would make 16,000 tokens."""
_LARGEST_FLOAT16 = torch.finfo(torch.float16).max - 1000
"""The bound to which vLLM clamps the tower's output."""


class Qwen25Vl(Family):
    projectors = ("merger",)
    tiling_switches = ()
    sizes_vary = True
    position_axes = 3

    def size_options(self, processor: Any, settings: Any) -> dict[str, Any]:
        """An image keeps its shape, within the area of `image_size` squared."""
        own = processor.image_processor.size
        usual = own["longest_edge"] if settings.tiling else min(own["longest_edge"], _USUAL_SIDE**2)
        most = settings.image_size**2 if settings.image_size else usual
        return {"size": {"shortest_edge": min(own["shortest_edge"], most), "longest_edge": most}}

    def patches(self, inputs: Mapping[str, Tensor]) -> int:
        return len(inputs["pixel_values"])

    def see(self, model: Any, projector: str, images: Sequence[Mapping[str, Tensor]]) -> list[Seen]:
        """The tower puts tokens back in order after its merger, so a stand-in takes that place."""
        vision, merger = self.config.vision_config, model.get_submodule(projector)
        model.set_submodule(projector, _ByToken(vision.spatial_merge_size**2))
        try:
            output = model.base_model.get_image_features(**joined(images), return_dict=True)
        finally:
            model.set_submodule(projector, merger)
        return [
            {
                "patches": _finite(output.pooler_output[index]).reshape(-1, vision.hidden_size),
                "grid": image["image_grid_thw"][:, 1:] // vision.spatial_merge_size,
                **self.also_seen(output, index),
            }
            for index, image in enumerate(images)
        ]

    def project(self, projector: nn.Module, images: Sequence[Seen]) -> Tensor:
        """Patches that were encoded in a wider dtype may have overflowed on their way here."""
        return super().project(projector, [{"patches": _finite(i["patches"])} for i in images])

    def also_seen(self, output: Any, index: int) -> Seen:
        return {}

    def positions(self, is_image: Tensor, images: Sequence[Seen]) -> Tensor:
        """Time, height and width. Text counts on all three, from an image's highest position."""
        parts, position, done = [], 0, 0
        for image in images:
            text, (height, width) = int(is_image[done:].int().argmax()), image["grid"][0].tolist()
            grid = torch.cartesian_prod(*map(torch.arange, (1, height, width)))
            parts += [_counted(position, text), position + text + grid]
            position, done = position + text + max(height, width), done + text + len(grid)
        return torch.cat([*parts, _counted(position, len(is_image) - done)])


class _ByToken(nn.Module):
    """Joins the patches of each token, as the merger does before its layers."""

    def __init__(self, patches: int) -> None:
        super().__init__()
        self._patches = patches

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(-1, self._patches * x.shape[-1])


def _finite(patches: Tensor) -> Tensor:
    """Clamp float16 patches, since the last block of the 3B model's tower overflows."""
    if patches.dtype != torch.float16:
        return patches
    return patches.clamp(-_LARGEST_FLOAT16, _LARGEST_FLOAT16)


def _counted(start: int, tokens: int) -> Tensor:
    return torch.arange(start, start + tokens)[:, None].expand(-1, 3)
