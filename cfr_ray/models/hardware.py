"""Choices that depend on the processor at hand."""

from __future__ import annotations

import platform
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from cfr_ray.config.settings import DType


def local_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32, so only real instructions count."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def training_dtype(setting: DType, device: torch.device) -> torch.dtype:
    halve = has_bfloat16(device) if setting == "auto" else setting == "bfloat16"
    return torch.bfloat16 if halve else torch.float32


def inference_dtype(setting: DType, device: torch.device) -> torch.dtype:
    """On a CPU, auto keeps float32 so that features agree between machines."""
    if setting == "auto" and device.type == "cpu":
        return torch.float32
    return training_dtype(setting, device)


def pack_linear_layers(modules: Iterable[nn.Module]) -> None:
    """Run frozen linear layers through oneDNN on an x86 CPU, for inference only.

    torch's default for float32 is two to four times slower on AMD processors and on batches of a
    few rows. The packed weights are a second copy, so a large model is left alone.
    """
    layers = [m for m in modules if type(m) is nn.Linear and m.weight.is_cpu]
    if (
        platform.machine() != "x86_64"
        or not torch.backends.mkldnn.is_available()
        or sum(layer.weight.numel() for layer in layers) > 2e9
    ):
        return
    for layer in layers:
        if layer.weight.dtype == torch.float32 or has_bfloat16(layer.weight.device):
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
            layer.forward = partial(_packed_linear, packed, layer.bias)  # type: ignore[method-assign]


def _packed_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out
