"""Corrected rows that go to their domain, whatever the router's scores say.

Every kind of router gets them. A pin holds only for that very row: what is merely like it is left
to the scores.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from cfr_ray.data.weights import Files
from cfr_ray.routing.kind import row_count
from cfr_ray.routing.moments import Features, present, stack

PINS_FILE = "pins.safetensors"
_VIEWS = ("text", "image", "system", "earlier")
_PREFIX = "pins."
_SAME = 0.9995
"""The cosine of one row's features on two machines."""


class Pin(NamedTuple):
    domain: int
    refused: bool


def new_pins(
    features: Features, rows: np.ndarray, refused: np.ndarray, router: Mapping[str, np.ndarray]
) -> Features:
    """Pins for the mask's rows. They win over those that the router has for the same rows.

    A row in the mask `refused` is pinned to be turned away.
    """
    order = np.full((rows.sum(), 1), router.get(f"{_PREFIX}order", np.zeros(1)).max() + 1)
    pins = {view: features[view][rows] for view in _VIEWS if view in features} | {"order": order}
    return pins | ({"refused": refused[rows, None].astype(float)} if refused.any() else {})


def joined(parts: Sequence[Features]) -> Features:
    rows = (zip(*part.values(), strict=True) for part in parts)
    pairs = zip(parts, rows, strict=True)
    return stack([dict(zip(part, row, strict=True)) for part, own in pairs for row in own])


def dump_pins(parts: Sequence[Features]) -> Files:
    pins = joined(parts)
    return {PINS_FILE: safetensors.numpy.save(pins)} if pins else {}


def load_pins(files: Mapping[str, bytes]) -> Features:
    """From among a domain's moments."""
    return safetensors.numpy.load(files[PINS_FILE]) if PINS_FILE in files else {}


def solve_pins(domains: Sequence[Features]) -> dict[str, np.ndarray]:
    """The router's arrays, from each domain's pins."""
    marked = [
        pins | {"domain": np.full_like(pins["order"], at)}
        for at, pins in enumerate(domains)
        if pins
    ]
    return {_PREFIX + view: rows for view, rows in joined(marked).items()}


def pin_count(arrays: Mapping[str, np.ndarray]) -> int:
    return len(arrays.get(f"{_PREFIX}order", ()))


def pinned(
    arrays: Mapping[str, np.ndarray], features: Features, allowed: np.ndarray
) -> dict[int, Pin]:
    """The newest pin of each of these rows that has one, in the domains of the mask `allowed`."""
    if not pin_count(arrays) or features.keys().isdisjoint(_VIEWS):
        return {}
    pins = {key.removeprefix(_PREFIX): a for key, a in arrays.items() if key.startswith(_PREFIX)}
    domains = pins["domain"][:, 0].astype(int)
    refused = pins.get("refused", np.zeros_like(pins["order"]))[:, 0] == 1
    same = same_rows(features, pins) & allowed[domains]
    newest = (same * pins["order"].T).argmax(1)
    return {
        row: Pin(int(domains[newest[row]]), bool(refused[newest[row]]))
        for row in np.flatnonzero(same.any(1)).tolist()
    }


def same_rows(first: Features, second: Features) -> np.ndarray:
    """[first's rows, second's rows]: whether the two are one row, as far as features tell."""
    same = np.ones((row_count(first), row_count(second)), bool)
    for view in _VIEWS:
        left, right = first.get(view), second.get(view)
        in_left = False if left is None else present(left)[:, None]
        in_right = False if right is None else present(right)
        lacking = left is None or right is None
        alike = False if lacking else unit_rows(first[view]) @ unit_rows(second[view]).T >= _SAME
        same &= alike | ~np.logical_or(in_left, in_right)
    return same


def unit_rows(rows: np.ndarray) -> np.ndarray:
    units: np.ndarray = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    return units
