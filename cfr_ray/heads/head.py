"""A solved head: from a row's features to its label, or to several."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cfr_ray.data.labels import OUT_OF_SCOPE, joined_labels, labels_in
from cfr_ray.heads.features import fourier_rows, linear_rows
from cfr_ray.routing.moments import Features

_SHARE_OF_THE_TOP = 0.5
"""Where a row may have several labels, it gets each that scores this share of the top score."""


class HeadKind(NamedTuple):
    waves: int = 0
    """How many Fourier features it reads, which need a text embedder. With none, it is linear."""
    several: bool = False
    """Whether a row may have several labels."""

    def rows(self, features: Features, width: int | None = None) -> np.ndarray:
        if self.waves:
            return fourier_rows(features, self.waves, width)
        return linear_rows(features, width)

    def labels_in(self, answer: str) -> Sequence[str]:
        return labels_in(answer) if self.several else [answer]


class Prediction(NamedTuple):
    answer: str
    """`OUT_OF_SCOPE` for a row that the head was taught to refuse."""
    lead: float
    """By how much the scores would have to change to give another answer."""
    top: float
    """The highest score. It is low for a row that is like none of the labels."""
    margins: np.ndarray
    """For each label, its score less the top score or, with several, less the threshold."""


@dataclass(frozen=True, eq=False)
class Head:
    answers: tuple[str, ...]
    weights: np.ndarray
    """[width, answers]."""
    biases: np.ndarray
    kind: HeadKind = HeadKind()

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """The answers that it can give."""
        return tuple(answer for answer in self.answers if answer != OUT_OF_SCOPE)

    def predict(self, features: Features, *, force: bool = False) -> list[Prediction]:
        """With `force`, no row is out of scope."""
        return self.predict_rows(self.kind.rows(features, len(self.weights)), force=force)

    def predict_rows(self, rows: np.ndarray, *, force: bool = False) -> list[Prediction]:
        scores = (rows.astype(self.weights.dtype) @ self.weights).astype(float) + self.biases
        if force and OUT_OF_SCOPE in self.answers:
            scores[:, self.answers.index(OUT_OF_SCOPE)] = -np.inf
        return [*map(self._several if self.kind.several else self._one, scores)]

    def _one(self, scores: np.ndarray) -> Prediction:
        best = int(scores.argmax())
        top, others = float(scores[best]), np.delete(scores, best)
        second = others.max() if np.isfinite(others).any() else 0.0
        return Prediction(self.answers[best], top - float(second), top, scores - top)

    def _several(self, scores: np.ndarray) -> Prediction:
        alone = self._one(scores)
        if alone.answer == OUT_OF_SCOPE:
            return alone
        margins = scores - min(alone.top, _SHARE_OF_THE_TOP * alone.top)
        chosen = (self.answers[at] for at in np.flatnonzero(margins >= 0))
        answer = joined_labels(label for label in chosen if label != OUT_OF_SCOPE)
        return Prediction(answer, float(np.abs(margins).min()), alone.top, margins)
