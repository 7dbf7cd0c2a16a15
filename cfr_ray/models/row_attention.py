"""Causal attention over rows that lie end to end, in which a token sees only its own row."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from cfr_ray.models.hardware import attention_for_new_lengths
from cfr_ray.models.language_model import attention_mask

ROW_ATTENTION = "cfr_rows"
"""The name for `set_attn_implementation`. transformers builds no mask for it."""


@dataclass(frozen=True)
class FlashRows:
    """All rows in one call of the flash kernel."""

    bounds: Tensor
    """Where each row starts, and where the last one ends, in int32."""
    longest: int

    def attend(
        self, states: list[Tensor], scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        query, key, value = (each[0].transpose(0, 1).contiguous() for each in states)
        out: Any = varlen_attn(
            query,
            key,
            value,
            self.bounds,
            self.bounds,
            self.longest,
            self.longest,
            scale=scale,
            window_size=(window - 1 if window else -1, 0),
            enable_gqa=True,
        )
        joined: Tensor = out[None]
        return joined


@dataclass(frozen=True)
class SeparateRows:
    """One call for each row, for the devices, precisions and masks that flash does not take."""

    lengths: list[int]
    ahead: Tensor | None
    """As in `Inputs`."""
    _masks: dict[int | None, list[Tensor | None]] = field(default_factory=dict)

    @torch.compiler.disable
    def attend(
        self, states: list[Tensor], scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        """It is left out of compiled layers, which would be compiled again for each row count."""
        query, key, value = states
        # Of CUDA's fused kernels, only flash takes grouped heads.
        group = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        by_row = [each.split(self.lengths, 2) for each in (query, key, value)]
        outs = []
        with attention_for_new_lengths(query.device):
            for q, k, v, mask in zip(*by_row, self._masks_for(window, query), strict=True):
                out = scaled_dot_product_attention(
                    q, k, v, mask, dropout, is_causal=mask is None, scale=scale
                )
                outs.append(out.transpose(1, 2))
        return torch.cat(outs, 1)

    def _masks_for(self, window: int | None, like: Tensor) -> list[Tensor | None]:
        """Return each row's mask, or None for a row that is plainly causal."""
        if window not in self._masks:
            places = torch.arange(max(self.lengths), device=like.device)[None]
            ahead = places.new_zeros(1, sum(self.lengths)) if self.ahead is None else self.ahead
            self._masks[window] = [
                attention_mask(places[:, :length], own, length, window, like)
                if self.ahead is not None or length > (window or length)
                else None
                for length, own in zip(self.lengths, ahead.split(self.lengths, 1), strict=True)
            ]
        return self._masks[window]


def takes_flash(config: Any, like: Tensor) -> bool:
    """Whether the flash kernel can train this language model, on this device and in this dtype."""
    if not like.is_cuda or getattr(config, "attention_dropout", None):
        return False
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    probe = like.new_empty(1, 1, 2, size).requires_grad_()
    call = SDPAParams(probe, probe, probe, None, 0.0, True, False)
    return size % 8 == 0 and can_use_flash_attention(call)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    rows: FlashRows | SeparateRows,
    scaling: float | None = None,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
    # Under autocast, a norm or the rotation may leave queries and keys in float32.
    states = [query.to(value.dtype), key.to(value.dtype), value]
    return rows.attend(states, scaling, sliding_window, dropout), None


AttentionInterface.register(ROW_ATTENTION, _attention)
