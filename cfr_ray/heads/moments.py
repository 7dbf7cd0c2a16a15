"""All that a head is solved from: the moments of its rows, and a count and a sum for each label."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from cfr_ray.data.labels import key_of
from cfr_ray.data.weights import Files
from cfr_ray.heads.features import fourier_penalty, linear_penalty
from cfr_ray.heads.head import Head, HeadKind
from cfr_ray.heads.solvers import WhitenedMeans, ridge
from cfr_ray.routing.moments import MOMENTS_FILE, Features, Moments, PackedMoments, dump_moments

_MOMENTS, _SUMS = "head-moments.safetensors", "head-sums.safetensors"
_NAMES, _KIND = "head-answers.json", "head-kind.json"


@dataclass(frozen=True, eq=False)
class HeadMoments:
    kind: HeadKind
    moments: Moments
    answers: tuple[str, ...]
    """The labels, sorted."""
    counts: np.ndarray
    sums: np.ndarray
    """[labels, width]."""

    @classmethod
    def of(
        cls,
        kind: HeadKind,
        features: Features,
        answers: Sequence[str],
        weights: np.ndarray | None = None,
    ) -> "HeadMoments":
        """`answers` has one for each row. `weights` are how often each row counts."""
        return cls.of_rows(kind, kind.rows(features), answers, weights)

    @classmethod
    def of_rows(
        cls,
        kind: HeadKind,
        rows: np.ndarray,
        answers: Sequence[str],
        weights: np.ndarray | None = None,
    ) -> "HeadMoments":
        from scipy.sparse import coo_array

        weights = np.ones(len(rows), np.int64) if weights is None else weights.astype(np.int64)
        pairs = [(row, label) for row, each in enumerate(answers) for label in kind.labels_in(each)]
        owners = np.array([row for row, _ in pairs], int)
        names, labels = _numbered(label for _, label in pairs)
        members = coo_array((weights[owners], (labels, owners)), (len(names), len(rows))).tocsr()
        scaled = rows if (weights == 1).all() else rows * np.sqrt(weights)[:, None]
        moments = Moments(int(weights.sum()), weights @ rows, scaled.T @ scaled)
        return cls(kind, moments, names, members.sum(1), members @ rows)

    @property
    def width(self) -> int:
        return len(self.moments.total)

    @property
    def penalty(self) -> np.ndarray:
        waves = self.kind.waves
        return fourier_penalty(self.moments, waves) if waves else linear_penalty(self.moments)

    def solve(self, penalty: np.ndarray | None = None) -> Head:
        return self.solve_without(np.zeros(len(self.answers), bool), penalty)[0]

    def solve_without(
        self, left_out: np.ndarray, penalty: np.ndarray | None = None
    ) -> tuple[Head, Head | None]:
        """Return its head and, if its kind makes that cheap, one that lacks this mask's labels."""
        parts = self.moments, self.counts, self.sums, self.penalty if penalty is None else penalty
        every = np.ones(len(self.answers), bool)
        if self.kind.several or not self.kind.waves:
            return self._head(every, *ridge(*parts)), None
        means = WhitenedMeans.of(*parts)
        fewer = self._head(~left_out, *means.weights(~left_out)) if left_out.any() else None
        return self._head(every, *means.weights(every)), fewer

    def relabelled(self, rename: Callable[[str], str]) -> "HeadMoments":
        """Labels that get the same name are joined."""
        return self._with_labels([*map(rename, self.answers)], self.counts, self.sums)

    def __add__(self, other: "HeadMoments") -> "HeadMoments":
        return self._joined(other, 1)

    def __sub__(self, other: "HeadMoments") -> "HeadMoments":
        return self._joined(other, -1)

    def dump(self) -> Files:
        moments = self.moments
        if self.kind.waves:  # It is large, and the penalty is far above this rounding.
            moments = replace(moments, gram=moments.gram.astype(np.float32))
        return {
            _MOMENTS: dump_moments({"head": moments})[MOMENTS_FILE],
            _SUMS: safetensors.numpy.save({"counts": self.counts, "sums": self.sums}),
            _NAMES: json.dumps(self.answers).encode(),
            _KIND: json.dumps(self.kind._asdict()).encode(),
        }

    @classmethod
    def load(cls, files: Mapping[str, bytes]) -> "HeadMoments | None":
        """None if these files have no head's moments."""
        if (described := described_head(files)) is None:
            return None
        sums = safetensors.numpy.load(files[_SUMS])
        moments = PackedMoments({MOMENTS_FILE: files[_MOMENTS]})["head"]
        return cls(described[0], moments, described[1], sums["counts"], sums["sums"])

    def _head(self, kept: np.ndarray, weights: np.ndarray, biases: np.ndarray) -> Head:
        answers = tuple(self.answers[at] for at in np.flatnonzero(kept))
        weights = weights.astype(np.float32) if self.kind.waves else weights
        return Head(answers, weights, biases, self.kind)

    def _joined(self, other: "HeadMoments", sign: int) -> "HeadMoments":
        """The two may differ in their labels, and in whether they have images."""
        width = max(self.width, other.width)
        first, second = self._widened(width), other._widened(width)
        moments = first.moments + second.moments if sign > 0 else first.moments - second.moments
        return replace(self, moments=moments)._with_labels(
            [*first.answers, *second.answers],
            np.concatenate([first.counts, sign * second.counts]),
            np.concatenate([first.sums, sign * second.sums]),
        )

    def _widened(self, width: int) -> "HeadMoments":
        if width == self.width:
            return self
        more, own = (0, width - self.width), self.moments
        moments = Moments(own.count, np.pad(own.total, more), np.pad(own.gram, more))
        return replace(self, moments=moments, sums=np.pad(self.sums, ((0, 0), more)))

    def _with_labels(
        self, labels: Sequence[str], counts: np.ndarray, sums: np.ndarray
    ) -> "HeadMoments":
        """Add up the entries of each label, and drop a label that has no rows left."""
        names, positions = _numbered(labels)
        all_counts, all_sums = np.zeros(len(names), np.int64), np.zeros((len(names), sums.shape[1]))
        np.add.at(all_counts, positions, counts)
        np.add.at(all_sums, positions, sums)
        kept = np.flatnonzero(all_counts > 0)
        answers = tuple(names[at] for at in kept)
        return replace(self, answers=answers, counts=all_counts[kept], sums=all_sums[kept])


def described_head(files: Mapping[str, bytes]) -> tuple[HeadKind, tuple[str, ...]] | None:
    """The kind and the labels of the head whose moments these files hold, if they hold any."""
    if _NAMES not in files:
        return None
    return HeadKind(**json.loads(files.get(_KIND, b"{}"))), tuple(json.loads(files[_NAMES]))


def _numbered(labels: Iterable[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the distinct labels, each as it was first spelled, and each entry's position there."""
    spellings, keys = dict[str, str](), []
    for label in labels:
        keys.append(key := key_of(label))
        spellings.setdefault(key, label)
    numbers = {key: number for number, key in enumerate(sorted(spellings))}
    return tuple(spellings[key] for key in numbers), np.array([numbers[key] for key in keys], int)
