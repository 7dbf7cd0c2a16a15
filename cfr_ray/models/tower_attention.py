"""Attention for a bfloat16 vision tower, on an x86 CPU without AMX.

There torch's fused kernel takes over twice as long as two products a head, and is no more exact.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PATCHES = range(512, 2049)
"""Fewer gain nothing, and the scores of more outgrow the processor's cache."""
_NAME = "cfr_by_head"


def suits(model: Any) -> bool:
    capabilities, tower = torch.cpu.get_capabilities(), getattr(model.config, "vision_config", None)
    return (
        (model.device.type, model.dtype) == ("cpu", torch.bfloat16)
        and bool(capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16"))
        and getattr(tower, "_attn_implementation", None) == "sdpa"
    )


def attend_by_head(model: Any) -> None:
    AttentionInterface.register(_NAME, _by_head)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model.set_attn_implementation({"vision_config": _NAME})


def _by_head(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    images, heads, patches, width = query.shape
    causal = options.get("is_causal") or getattr(module, "is_causal", False)
    biased = attention_mask is not None or options.get("position_bias") is not None
    if causal or biased or patches not in PATCHES or key.shape != query.shape:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or width**-0.5
    out = query.new_empty(images, patches, heads, width)
    for image in range(images):
        for head in range(heads):
            scores = query[image, head] * scale @ key[image, head].T
            out[image, :, head] = scores.softmax(1) @ value[image, head]
    return out, None
