"""LLaVA-NeXT: always in tiles, which are projected and then laid out line by line."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cfr_ray.models.families.family import Family, Seen
from cfr_ray.models.families.llava import Llava


class LlavaNext(Family):
    projectors, tiling_switches, own_code_names = Llava.projectors, (), Llava.own_code_names
    sizes_vary = True

    def see(self, model: Any, projector: str, images: Sequence[Mapping[str, Tensor]]) -> list[Seen]:
        """`order` gives each token's patch, or -1 for the `newline` that ends a line."""
        seen, inner = super().see(model, projector, images), model.base_model
        for each, inputs in zip(seen, images, strict=True):
            shape, strategy = each["patches"].shape[:2], self.config.vision_feature_select_strategy
            numbers, end = torch.arange(shape.numel()).view(*shape, 1), torch.tensor([-1])
            (order,), _ = inner.pack_image_features([numbers], inputs["image_sizes"], strategy, end)
            each |= {"order": order[:, 0], "newline": inner.image_newline.detach().clone()}
        return seen

    def project(self, projector: nn.Module, images: Sequence[Seen]) -> Tensor:
        tiles = projector(torch.cat([image["patches"] for image in images]))
        parts = zip(tiles.split([len(image["patches"]) for image in images]), images, strict=True)
        return torch.cat(
            [
                torch.cat([own.flatten(0, 1), each["newline"][None]])[each["order"]]
                for own, each in parts
            ]
        )
