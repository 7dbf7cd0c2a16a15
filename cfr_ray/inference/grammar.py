"""Holding an answer to a grammar or a closed set, by a mask with one bit for each token."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from cfr_ray.errors import InputError
from cfr_ray.inference.to_device import to_device

if TYPE_CHECKING:
    from llguidance import LLMatcher


def grammar_mask(matcher: LLMatcher) -> np.ndarray:
    """Return the mask of the tokens that may come next: bytes, with the lowest bit first."""
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise InputError(f"The required shape is too complex to enforce: {cause[:200]}")
    return mask


def mask_of(tokens: Iterable[int]) -> np.ndarray:
    """Return the mask that allows only these tokens."""
    ids = np.fromiter(tokens, np.int64)
    flags = np.zeros(ids.max() + 1, bool)
    flags[ids] = True
    return np.packbits(flags, bitorder="little")


def fitted(mask: np.ndarray, size: int) -> np.ndarray:
    """Return the mask for a row of `size` logits, which a tokenizer's size need not equal."""
    mask = np.packbits(np.unpackbits(mask, count=size, bitorder="little"), bitorder="little")
    if not mask.any():
        raise InputError("The required shape needs a token that the model does not have.")
    return mask


def allowed_tokens(mask: np.ndarray) -> Tensor:
    """Return the ids that a mask allows, on the host."""
    return torch.from_numpy(np.flatnonzero(np.unpackbits(mask, bitorder="little").view(bool)))


def apply_masks(logits: Tensor, masks: Sequence[np.ndarray]) -> None:
    """Set to -inf, in place, each row's logits that its mask forbids."""
    codes = to_device(np.stack(masks), np.uint8, logits.device).long()
    forbidden = _forbidden_by_byte(logits.device)[codes].view(torch.bool)
    logits.masked_fill_(forbidden[:, : logits.shape[1]], -torch.inf)


@cache
def _forbidden_by_byte(device: torch.device) -> Tensor:
    """For each value of a mask's byte: a flag for each of its eight tokens, held in one int64."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")
    return to_device((bits == 0).view(np.int64), np.int64, device)
