"""Solving a domain's head: its sums go up the reduce tree, and the RouterActor solves them."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.evaluation.scorers import Scorer, row_kind
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.head import HeadMoments
from cfr_ray.heads.readout import Readout
from cfr_ray.runtime.executor import Executor, Pending
from cfr_ray.stages.encoded_split import EncodedSplit, read_features
from cfr_ray.stages.reduce import SHARDS_PER_PARTIAL, chunks, sum_to_a_few

_FOLDS = 5


@dataclass(frozen=True)
class SolvedHead:
    readout: Readout
    moments: Files
    marks: np.ndarray
    """How each of some rows scored under a head that had not seen it."""


@dataclass(frozen=True)
class _Labelled:
    files: Sequence[Location]
    answers: Sequence[str]
    labels: np.ndarray


def solve_head(
    executor: Executor,
    split: EncodedSplit,
    rows: Rows,
    answers: Sequence[str],
    labels: np.ndarray,
    scorer: Scorer,
    earlier: Weights | None,
) -> Pending[SolvedHead]:
    """`labels` are each row's position in `answers`, or -1. `earlier` are moments to add to."""
    files, shards = (
        chunks(each, SHARDS_PER_PARTIAL) for each in (split.feature_files(), split.shards)
    )
    partials = [
        executor.submit(_partial, _Labelled(own, answers, labels[np.concatenate(positions)]))
        for own, positions in zip(files, shards, strict=True)
    ]
    sampled, positions = split.sample()
    sample, some = _Labelled(sampled, answers, labels[positions]), rows.take(positions)
    level = sum_to_a_few(executor, partials, _sum)
    return executor.submit_central(
        _solve, earlier, sample, some.subjects, some.samples, scorer, *level
    )


def _partial(rows: _Labelled) -> HeadMoments:
    with threadpool_limits(1):
        return HeadMoments.of(read_features(rows.files), rows.answers, rows.labels)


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
    """Cross-validation needs only the moments, less those of a fold."""
    old = HeadMoments.load(earlier.read()) if earlier else None
    moments, features = _sum(*filter(None, [old]), *parts), read_features(sample.files)
    references = [(each.answers, row_kind(each)) for each in samples]
    folds = np.unique(subjects, return_inverse=True)[1] % _FOLDS
    marks, leads = [], []
    with threadpool_limits(1):
        for fold in range(folds.max() + 1 if folds.any() else 0):
            held = np.flatnonzero(folds == fold)
            own = {view: rows[held] for view, rows in features.items()}
            head = (moments - HeadMoments.of(own, sample.answers, sample.labels[held])).solve()
            chosen, lead = head.predict(own)
            marks += [
                scorer(head.answers[c], *references[r]) for c, r in zip(chosen, held, strict=True)
            ]
            leads += lead.tolist()
        calibration = Calibration.fit(np.array(leads), np.array(marks))
        head = moments.solve()
    return SolvedHead(Readout(head, calibration=calibration), moments.dump(), np.array(marks))
