"""Holding an answer to a grammar."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from cfr_ray.errors import InputError

if TYPE_CHECKING:
    from llguidance import LLMatcher


def allowed_tokens(matcher: LLMatcher) -> np.ndarray:
    """A flag for each token of the vocabulary."""
    allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise InputError(f"The required shape is too complex to enforce: {cause[:200]}")
    return allowed
