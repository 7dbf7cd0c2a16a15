"""All that is kept of a domain's training rows: a count, a sum and a Gram matrix per view."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy

Features = dict[str, np.ndarray]
"""Per view, [rows, width]. A row that lacks the view, such as `image` for text, holds NaN."""

MOMENTS_FILE = "moments.safetensors"
FEWEST_ROWS_A_SUM = 5
"""A sum over fewer would all but store a row's own feature."""


def stack(rows: Sequence[Mapping[str, np.ndarray]]) -> Features:
    views = {view: np.full_like(vector, np.nan) for row in rows for view, vector in row.items()}
    return {view: np.stack([row.get(view, nan) for row in rows]) for view, nan in views.items()}


def take(features: Features, rows: np.ndarray) -> Features:
    """These rows, by position or mask, in the views that any of them has."""
    taken = {view: each[rows] for view, each in features.items()}
    return {view: each for view, each in taken.items() if present(each).any()}


def present(features: np.ndarray) -> np.ndarray:
    """Which rows have this view."""
    has: np.ndarray = ~np.isnan(features[:, 0])
    return has


@dataclass(frozen=True, eq=False)
class Groups:
    """Parts of a domain, such as the rows of each answer."""

    counts: np.ndarray
    centres: np.ndarray

    def __add__(self, other: "Groups") -> "Groups":
        counts = np.concatenate([self.counts, other.counts])
        return Groups(counts, np.concatenate([self.centres, other.centres]))


@dataclass(frozen=True, eq=False)
class Moments:
    count: int
    total: np.ndarray
    """Σh, [width], in float64."""
    gram: np.ndarray
    """Σhᵀh, [width, width], in float64."""
    quantiles: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Of the distances at which unseen rows lie. See `familiarity`."""
    groups: Groups | None = None
    """Only an embedder's view has them."""
    strangers: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The distances of the rows that were given as out of scope. They are in none of the sums."""

    @classmethod
    def of(cls, features: np.ndarray) -> "Moments":
        rows = features[present(features)].astype(np.float64)
        return cls(len(rows), rows.sum(0), rows.T @ rows)

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.count + other.count, self.total + other.total, self.gram + other.gram)

    def __sub__(self, other: "Moments") -> "Moments":
        return Moments(self.count - other.count, self.total - other.total, self.gram - other.gram)

    @property
    def mean(self) -> np.ndarray:
        return self.total / self.count

    @property
    def covariance(self) -> np.ndarray:
        return self.gram / self.count - np.outer(self.mean, self.mean)

    @property
    def centres(self) -> np.ndarray:
        """[groups, width], or the mean where there are no groups."""
        return self.groups.centres if self.groups else self.mean

    @property
    def within(self) -> np.ndarray:
        """The covariance of the rows around their centres."""
        if not self.groups:
            return self.covariance
        offsets = self.groups.centres - self.mean
        within: np.ndarray = (
            self.covariance - (offsets.T * self.groups.counts / self.count) @ offsets
        )
        return within


def variance_floor(covariance: np.ndarray, mean: np.ndarray, share: float) -> float:
    """A share of the mean variance, and above zero even if all rows are the same."""
    return float(share * max(0, np.trace(covariance)) + 1e-5 * mean @ mean + 1e-30) / len(mean)


DomainMoments = dict[str, Moments]
"""By view."""


def add_moments(parts: Sequence[DomainMoments]) -> DomainMoments:
    """Sum in the order given, which fixes the rounding."""
    total: DomainMoments = {}
    for part in parts:
        for view, moments in part.items():
            total[view] = total[view] + moments if view in total else moments
    return total


def dump_moments(domain: DomainMoments) -> dict[str, bytes]:
    arrays = {}
    for view, moments in domain.items():
        arrays[f"{view}.count"] = np.array([moments.count])
        arrays[f"{view}.total"] = moments.total
        arrays[f"{view}.quantiles"] = moments.quantiles
        arrays[f"{view}.gram"] = moments.gram[_upper(len(moments.total))]  # It is symmetric.
        if len(moments.strangers):
            arrays[f"{view}.strangers"] = moments.strangers
        if moments.groups:
            arrays[f"{view}.group_counts"] = moments.groups.counts
            arrays[f"{view}.group_centres"] = moments.groups.centres
    return {MOMENTS_FILE: safetensors.numpy.save(arrays)}


def load_moments(files: Mapping[str, bytes]) -> DomainMoments:
    return dict(PackedMoments(files))


class PackedMoments(Mapping[str, Moments]):
    """A domain's stored moments, of which a view is unpacked when it is first asked for."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = {name: data for name, data in files.items() if name != MOMENTS_FILE}
        """Those that are stored beside them."""
        self._arrays = safetensors.numpy.load(files[MOMENTS_FILE])
        self._views = sorted({key.partition(".")[0] for key in self._arrays})
        self._unpacked: DomainMoments = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)

    def __contains__(self, view: object) -> bool:
        return view in self._views

    def __getitem__(self, view: str) -> Moments:
        if view not in self._unpacked:
            self._unpacked[view] = self._unpack(view)
        return self._unpacked[view]

    def _unpack(self, view: str) -> Moments:
        count, total, packed, quantiles = (
            self._arrays[f"{view}.{part}"] for part in ("count", "total", "gram", "quantiles")
        )
        gram, upper = np.empty((len(total), len(total))), _upper(len(total))
        gram[upper] = gram.T[upper] = packed
        counts = self._arrays.get(f"{view}.group_counts")
        groups = None if counts is None else Groups(counts, self._arrays[f"{view}.group_centres"])
        strangers = self._arrays.get(f"{view}.strangers", np.empty(0))
        return Moments(int(count[0]), total, gram, quantiles, groups, strangers)


def _upper(width: int) -> np.ndarray:
    return ~np.tri(width, k=-1, dtype=bool)
