"""A ViT cut in two: frozen lower blocks that run once per image, and a top that is copied."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from cfr_ray.config.settings import Settings
from cfr_ray.errors import SettingsError
from cfr_ray.models.hub import pretrained


def pixels_of(images: Sequence[Image.Image], size: int, processor: Any) -> Tensor:
    """Resize whole, with no crop, and normalise as the model was trained."""
    resized = [image.resize((size, size), Image.Resampling.BICUBIC) for image in images]
    array = (np.array(resized) / 255 - processor.image_mean) / processor.image_std
    return torch.from_numpy(array).permute(0, 3, 1, 2)


def any_size_options(model: nn.Module) -> dict[str, bool]:
    """ViT must be told to resize its position embeddings. DINOv2 always does."""
    resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return {"interpolate_pos_encoding": True} if resizes else {}


class Top(nn.Module):
    """The last blocks: hidden states [rows, tokens, width] to features [rows, features]."""

    def __init__(self, blocks: Sequence[nn.Module], norm: nn.Module, pooling: str) -> None:
        super().__init__()
        self.blocks, self.norm, self.pooling = nn.ModuleList(blocks), norm, pooling

    def tokens(self, hidden: Tensor) -> Tensor:
        for block in self.blocks:
            hidden = block(hidden)
        tokens: Tensor = self.norm(hidden)
        return tokens

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = self.tokens(hidden)
        if self.pooling == "class":
            return tokens[:, 0]
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)


class Branches(nn.Module):
    """The collaborative backbone's trainable part."""

    def __init__(self, top: Top) -> None:
        super().__init__()
        self.global_top, self.local_top = copy.deepcopy(top), copy.deepcopy(top)

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.global_top(hidden), self.local_top(hidden)


class Vit:
    def __init__(self, settings: Settings, device: torch.device, dtype: torch.dtype) -> None:
        self.name, self.device, self.dtype = settings.backbone.model, device, dtype
        self.model = pretrained(transformers.AutoModel, settings.backbone, dtype=dtype)
        self.model.requires_grad_(False).eval().to(device)
        self._processor = pretrained(transformers.AutoImageProcessor, settings.backbone)
        config = self.model.config
        self.size: int = settings.backbone.image_size or config.image_size
        stacks = [m for m in self.model.modules() if isinstance(m, nn.ModuleList)]
        if len(stacks) != 1 or not hasattr(self.model, "layernorm"):
            raise self.unsupported()
        cut = len(stacks[0]) - settings.lear.blocks
        self.lower = list(stacks[0])[:cut]
        self.top = Top(list(stacks[0])[cut:], self.model.layernorm, settings.lear.pooling)
        self.width: int = config.hidden_size * (1 if settings.lear.pooling == "class" else 2)
        spaced = np.linspace(0, cut, settings.lear.taps + 2)[1:-1].round()
        self._tapped = set(spaced.tolist()) - {0}
        self.tap_width: int = config.hidden_size * len(self._tapped)
        self.options = any_size_options(self.model)

    def pixels(self, images: Sequence[Image.Image]) -> Tensor:
        return pixels_of(images, self.size, self._processor).to(self.device, self.dtype)

    def below(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the frozen blocks' output, and the taps [rows, tap_width].

        Earlier blocks keep the textures and strokes that the last ones have learned to ignore.
        """
        hidden = self.model.embeddings(pixels, **self.options)
        taps = [hidden[:, 0, :0]]
        for number, block in enumerate(self.lower, 1):
            hidden = block(hidden)
            if number in self._tapped:
                taps.append(self.model.layernorm(hidden[:, 1:]).mean(1))
        return hidden, torch.cat(taps, 1)

    def batch(self, rows: Sequence[Mapping[str, Tensor]]) -> tuple[Tensor, Tensor]:
        """What `below` gave for these encoded rows."""
        hidden, taps = (
            torch.stack([row[key].to(self.device, self.dtype) for row in rows])
            for key in ("hidden", "taps")
        )
        return hidden, taps

    def unsupported(self) -> SettingsError:
        return SettingsError(f"backbone.model: LEAR needs a ViT or DINOv2, and {self.name} is not.")
