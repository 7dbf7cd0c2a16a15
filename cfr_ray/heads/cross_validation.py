"""Measuring a head on rows that it has not seen, and on labels that it has not seen.

A fold's head comes from the moments less those of the fold, so the other rows are not read again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cfr_ray.data.labels import OUT_OF_SCOPE, key_of
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.head import Head, Prediction
from cfr_ray.heads.moments import HeadMoments
from cfr_ray.routing.moments import Features

_FOLDS = 5
_FEWEST_LABELS = 8
"""With fewer, the labels mostly cover all that can occur, as yes and no do."""
_RIVALS = 10


@dataclass
class Folds:
    predictions: dict[int, Prediction] = field(default_factory=dict)
    """By row."""
    strangers: list[Prediction] = field(default_factory=list)
    """For rows whose label was held out. They stand for input that was not taught."""
    labels: list[tuple[float, bool]] = field(default_factory=list)
    """Where rows have several: the margins of their likeliest labels, and which are right."""

    def calibration(self, marks: np.ndarray) -> Calibration | None:
        """`marks` are in the order of `predictions`. A stranger's answer is always wrong."""
        pairs = [*zip(self.predictions.values(), marks, strict=True)]
        pairs += [(each, 0.0) for each in self.strangers]
        given = [(each.lead, each.top, mark) for each, mark in pairs if each.answer != OUT_OF_SCOPE]
        leads, tops, right = np.reshape(given, (-1, 3)).T
        return Calibration.fit(leads, right, tops if self.strangers else None)

    def label_calibration(self) -> Calibration | None:
        margins, right = np.reshape(self.labels, (-1, 2)).T
        return Calibration.fit(margins, right)


def cross_validate(
    moments: HeadMoments, features: Features, answers: Sequence[str], subjects: np.ndarray
) -> Folds:
    """These are some of the rows behind `moments`. Rows of one subject are held out together."""
    kind, penalty, found = moments.kind, moments.penalty, Folds()
    rows = kind.rows(features, moments.width)
    if moments.moments.count == len(rows) < moments.width:
        rows, penalty = _in_their_span(rows / np.sqrt(penalty)), np.ones(len(rows))
        moments = HeadMoments.of_rows(kind, rows, answers)
    folds = _folds(subjects, answers)
    for fold in range(folds.max() + 1 if folds.any() else 0):
        held = np.flatnonzero(folds == fold)
        own = [answers[row] for row in held.tolist()]
        rest = moments - HeadMoments.of_rows(kind, rows[held], own)
        untaught = {*map(key_of, _may_be_held_out(moments)[fold::_FOLDS])}
        left_out = np.array([key_of(label) in untaught for label in rest.answers])
        head, without = rest.solve_without(left_out & ~left_out.all(), penalty)
        predictions = head.predict_rows(rows[held])
        found.predictions |= dict(zip(held.tolist(), predictions, strict=True))
        if without:
            is_stranger = [key_of(answer) in untaught for answer in own]
            found.strangers += without.predict_rows(rows[held[is_stranger]])
        if kind.several:
            found.labels += _by_label(head, predictions, own)
    return found


def _folds(subjects: np.ndarray, answers: Sequence[str]) -> np.ndarray:
    """Each row's fold. An answer's subjects are dealt out in turn, so that no fold has them all."""
    _, first, subject = np.unique(subjects, return_index=True, return_inverse=True)
    order = sorted(range(len(first)), key=lambda at: answers[int(first[at])])
    return np.asarray(np.argsort(order)[subject] % _FOLDS)


def _in_their_span(rows: np.ndarray) -> np.ndarray:
    """[rows, rows], with the same inner products. Solving in that basis is exact, and quicker."""
    variances, axes = np.linalg.eigh(rows @ rows.T)
    return np.asarray(axes * np.sqrt(variances.clip(0)))


def _may_be_held_out(moments: HeadMoments) -> list[str]:
    """A label that many of the rows have, such as "yes", cannot stand for an untaught one."""
    if len(moments.answers) < _FEWEST_LABELS:
        return []
    most = 1.25 * moments.counts.sum() / _FEWEST_LABELS
    pairs = zip(moments.answers, moments.counts, strict=True)
    return [label for label, count in pairs if count <= most and label != OUT_OF_SCOPE]


def _by_label(
    head: Head, predictions: Sequence[Prediction], answers: Sequence[str]
) -> list[tuple[float, bool]]:
    found = []
    for prediction, answer in zip(predictions, answers, strict=True):
        right = {*map(key_of, head.kind.labels_in(answer))}
        if prediction.answer != OUT_OF_SCOPE:
            likeliest = np.argsort(-prediction.margins)[:_RIVALS]
            found += [
                (prediction.margins[at], key_of(head.answers[at]) in right) for at in likeliest
            ]
    return found
