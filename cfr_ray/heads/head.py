"""A classifier over a domain's answers, solved from its moments by ridge regression."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from cfr_ray.data.weights import Files
from cfr_ray.heads.training_labels import key_of
from cfr_ray.routing.moments import MOMENTS_FILE, Features, Moments, PackedMoments, dump_moments

_MOMENTS, _SUMS, _NAMES = "head-moments.safetensors", "head-sums.safetensors", "head-answers.json"
_PENALTY = 0.5
"""On features of unit variance, and for each row."""
_FLOOR = 0.05
"""The share of the mean variance that each feature's own is raised by."""


def head_rows(features: Features, width: int | None = None) -> np.ndarray:
    """The text, then all that is known of the image, or zeros for a row with none."""
    parts = (features.get("text"), features.get("detail", features.get("image")))
    rows = np.nan_to_num(np.concatenate([part for part in parts if part is not None], 1))
    width = width or rows.shape[1]
    return np.pad(rows[:, :width].astype(np.float64), ((0, 0), (0, max(0, width - rows.shape[1]))))


@dataclass(frozen=True, eq=False)
class Head:
    answers: tuple[str, ...]
    weights: np.ndarray
    """[width, answers]."""
    biases: np.ndarray

    def predict(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """Each row's answer, by its position, and that answer's lead over the next."""
        order, leads = self.rank(features)
        return order[:, 0], leads

    def rank(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """The same with all answers, the best first."""
        scores = head_rows(features, len(self.weights)) @ self.weights + self.biases
        ranked = np.sort(np.pad(scores, ((0, 0), (0, int(len(self.answers) < 2)))), 1)
        return np.argsort(-scores, 1, kind="stable"), ranked[:, -1] - ranked[:, -2]


@dataclass(frozen=True, eq=False)
class HeadMoments:
    moments: Moments
    """Of all rows, also those whose answer has no sum."""
    answers: tuple[str, ...]
    counts: np.ndarray
    sums: np.ndarray
    """[answers, width]."""

    @classmethod
    def of(
        cls,
        features: Features,
        answers: Sequence[str],
        labels: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> "HeadMoments":
        """`labels` are positions in `answers`, or -1. `weights` are how often each row counts."""
        rows, members = head_rows(features), np.arange(len(answers))[:, None] == labels
        if weights is None:
            return cls(Moments.of(rows), tuple(answers), members.sum(1), members @ rows)
        moments = Moments(int(weights.sum()), weights @ rows, (rows.T * weights) @ rows)
        return cls(moments, tuple(answers), members @ weights, (members * weights) @ rows)

    def positions(self, answers: Sequence[str]) -> list[int]:
        """Of these among its own, however they are spelled."""
        known = {key_of(name): at for at, name in enumerate(self.answers)}
        return [known[key_of(name)] for name in answers]

    def __add__(self, other: "HeadMoments") -> "HeadMoments":
        return self._joined(other, 1)

    def __sub__(self, other: "HeadMoments") -> "HeadMoments":
        return self._joined(other, -1)

    def solve(self) -> Head:
        import scipy.linalg

        moments, covariance = self.moments, self.moments.covariance
        variances = np.diag(covariance).clip(0)
        covariance += _PENALTY * np.diag(variances + _FLOOR * variances.mean() + 1e-9)
        shares = self.counts / moments.count
        targets = self.sums.T / moments.count - np.outer(moments.mean, shares)
        weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(covariance), targets)
        return Head(self.answers, weights, shares - moments.mean @ weights)

    def dump(self) -> Files:
        return {
            _MOMENTS: dump_moments({"head": self.moments})[MOMENTS_FILE],
            _SUMS: safetensors.numpy.save({"counts": self.counts, "sums": self.sums}),
            _NAMES: json.dumps(self.answers).encode(),
        }

    @classmethod
    def load(cls, files: Mapping[str, bytes]) -> "HeadMoments | None":
        """From among a domain's other moments, if it has these."""
        if _NAMES not in files:
            return None
        sums = safetensors.numpy.load(files[_SUMS])
        moments = PackedMoments({MOMENTS_FILE: files[_MOMENTS]})["head"]
        return cls(moments, tuple(json.loads(files[_NAMES])), sums["counts"], sums["sums"])

    def _joined(self, other: "HeadMoments", sign: int) -> "HeadMoments":
        """The two may differ in their answers, and in whether they have images."""
        names = {key_of(name): name for name in (*other.answers, *self.answers)}
        order = {key: at for at, key in enumerate(sorted(names))}
        width = max(self.sums.shape[1], other.sums.shape[1])
        counts, sums = np.zeros(len(order), np.int64), np.zeros((len(order), width))
        rows, total, gram = 0, np.zeros(width), np.zeros((width, width))
        for part, factor in ((self, 1), (other, sign)):
            at, own = [order[key_of(name)] for name in part.answers], part.sums.shape[1]
            counts[at] += factor * part.counts
            sums[at, :own] += factor * part.sums
            rows += factor * part.moments.count
            total[:own] += factor * part.moments.total
            gram[:own, :own] += factor * part.moments.gram
        return HeadMoments(
            Moments(rows, total, gram), tuple(map(names.__getitem__, order)), counts, sums
        )
