"""Solving a domain's head: its sums go up the reduce tree, and the RouterActor solves them."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.evaluation.scorers import Scorer, row_kind
from cfr_ray.heads.cross_validation import cross_validate
from cfr_ray.heads.head import HeadKind
from cfr_ray.heads.moments import HeadMoments
from cfr_ray.heads.readout import Readout
from cfr_ray.heads.training_labels import TrainingLabels
from cfr_ray.routing.moments import take
from cfr_ray.runtime.executor import Executor, Pending
from cfr_ray.stages.encoded_split import EncodedSplit, SomeRows
from cfr_ray.stages.reduce import SHARDS_PER_PARTIAL, sum_to_a_few


@dataclass(frozen=True)
class SolvedHead:
    readout: Readout
    moments: Files
    rows: np.ndarray
    """The positions of the in-scope rows on which it was cross-validated."""
    marks: np.ndarray
    """How each of those scored under a head that had not seen it."""
    single_rows: tuple[str, ...]
    """The labels that have only one row."""
    evidence: np.ndarray
    """[rows, 3]: the lead, the top score and the mark of each cross-validated answer."""


@dataclass(frozen=True)
class _Labelled:
    rows: SomeRows
    answers: Sequence[str | None]
    kind: HeadKind


def solve_head(
    executor: Executor,
    split: EncodedSplit,
    rows: Rows,
    labels: TrainingLabels,
    kind: HeadKind,
    scorer: Scorer,
    earlier: Weights | None,
) -> Pending[SolvedHead]:
    """`earlier` are a head's moments to add to."""

    def labelled(some: SomeRows) -> _Labelled:
        return _Labelled(some, labels.of_rows(some.positions), kind)

    parts = split.parts(labels.labels >= 0, SHARDS_PER_PARTIAL)
    level = sum_to_a_few(executor, [executor.submit(_partial, labelled(p)) for p in parts], _sum)
    sample = labelled(split.sample(labels.labels))
    some = rows.take(sample.rows.positions)
    return executor.submit_central(
        _solve, earlier, sample, some.subjects, some.samples, scorer, *level
    )


def _partial(part: _Labelled) -> HeadMoments:
    with threadpool_limits(1):
        return HeadMoments.of(part.kind, part.rows.features(), [*filter(None, part.answers)])


def _sum(*parts: HeadMoments) -> HeadMoments:
    return reduce(operator.add, parts)


def _solve(
    earlier: Weights | None,
    sample: _Labelled,
    subjects: np.ndarray,
    samples: Iterable[Sample],
    scorer: Scorer,
    *parts: HeadMoments,
) -> SolvedHead:
    old = HeadMoments.load(earlier.read()) if earlier else None
    moments = _sum(*filter(None, [old]), *parts)
    answered = np.flatnonzero([answer is not None for answer in sample.answers])
    features, answers = take(sample.rows.features(), answered), [*filter(None, sample.answers)]
    references = [(each.answers, row_kind(each)) for each in samples]
    with threadpool_limits(1):
        folds = cross_validate(moments, features, answers, subjects[answered])
        tried = answered[list(folds.predictions)]
        pairs = zip(folds.predictions.values(), tried, strict=True)
        marks = np.array([scorer(each.answer, *references[row]) for each, row in pairs])
        # With several labels, an answer is right only if it has all of them and no other.
        calibration = folds.calibration(np.floor(marks) if sample.kind.several else marks)
        readout = Readout(moments.solve(), (), calibration, folds.label_calibration())
    in_scope = np.array([answers[row] != OUT_OF_SCOPE for row in folds.predictions], bool)
    single = (moments.answers[at] for at in np.flatnonzero(moments.counts == 1))
    positions = sample.rows.positions[tried[in_scope]]
    given = zip(folds.predictions.values(), marks, strict=True)
    evidence = np.reshape([(each.lead, each.top, mark) for each, mark in given], (-1, 3))
    marks, evidence = marks[in_scope], evidence[in_scope]
    return SolvedHead(readout, moments.dump(), positions, marks, tuple(single), evidence)
