"""A system prompt as evidence: the one that a domain was trained with selects that domain."""

from collections.abc import Mapping

import numpy as np

from cfr_ray.routing.ellipsoid import leading_axes
from cfr_ray.routing.moments import Moments

_VARIANTS, _EXPLAINED = 4, 0.9
_REWORDED, _TIE = 0.6, 0.02
"""The cosine from which a prompt counts as a rewording, and the lead that beats another's."""


def instruction_of(moments: Mapping[str, Moments]) -> np.ndarray | None:
    """[variants, width], if most of the domain's rows have one of a few system prompts."""
    if "system" not in moments or 2 * moments["system"].count < moments["text"].count:
        return None
    shares, axes = leading_axes(moments["system"].gram / moments["system"].count, _VARIANTS)
    return (axes * (shares > 0.01)).T if shares.sum() >= _EXPLAINED else None


def selected(instructions: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """[rows, domains]: whose instruction each row's system prompt is."""
    match = np.linalg.norm(instructions @ np.nan_to_num(prompts).T, axis=1).T
    chosen: np.ndarray = match >= (match.max(1, keepdims=True) - _TIE).clip(_REWORDED)
    return chosen
