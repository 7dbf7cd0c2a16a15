"""Reducing: partial moments, tree-reduced into the RouterActor, which solves the router.

Moments are outputs of tasks, never effects on the actor, so a retry counts no row twice.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.config.settings import Settings
from cfr_ray.data.rows import Rows
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import CfrError
from cfr_ray.routing.conversation import LAST_TURN
from cfr_ray.routing.familiarity import distance_quantiles, with_strangers
from cfr_ray.routing.groups import find_members, groups_of
from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import (
    FEWEST_ROWS_A_SUM,
    DomainMoments,
    Groups,
    Moments,
    add_moments,
    dump_moments,
    load_moments,
    present,
    take,
)
from cfr_ray.routing.pins import dump_pins, load_pins
from cfr_ray.routing.router import Router, kind_of, solve_stored
from cfr_ray.runtime.executor import Executor, Pending, Result
from cfr_ray.stages.encoded_split import EncodedSplit, SomeRows

SHARDS_PER_PARTIAL = 64  # A partial is 128 MiB a view at width 4096, so each covers many rows.
FAN_IN = 4
OF_ONE_ROW = ("earlier", "topic", "detail", LAST_TURN)
"""The columns of a row's features that get no moments."""


class Reduced(NamedTuple):
    moments: Files
    centres: dict[str, np.ndarray]
    """For each view that the rows have: which of its centres has each row, or -1."""


@dataclass(frozen=True)
class _Sample:
    """Some thousands of a domain's rows, or all if they are fewer."""

    rows: SomeRows
    subjects: np.ndarray
    labels: np.ndarray
    out_of_scope: np.ndarray
    every_answer: bool


def reduce_moments(
    executor: Executor,
    split: EncodedSplit,
    rows: Rows,
    earlier: Weights | None = None,
    *,
    embedded: Collection[str] = (),
    labels: np.ndarray | None = None,
    every_answer: bool = False,
) -> Pending[Reduced]:
    """The `embedded` views get groups, which follow the answers' `labels` where those suit.

    With `every_answer`, even an answer of one row gets a centre, which is then that row's feature.
    Rows that are out of scope are in no sum. Only their distances are kept.
    """
    in_scope = ~rows.out_of_scope
    parts = split.parts(in_scope, SHARDS_PER_PARTIAL)
    level = sum_to_a_few(executor, [executor.submit(_partial_moments, p) for p in parts], _sum)
    labels = np.full(len(rows), -1) if labels is None else labels
    some = split.sample(labels)
    at = some.positions
    sample = _Sample(some, rows.subjects[at], labels[at], ~in_scope[at], every_answer)
    counts = len(rows), int(in_scope.sum())
    return executor.submit_central(_gather, *counts, earlier, sample, embedded, *level)


def sum_to_a_few(
    executor: Executor, level: list[Pending[Result]], add: Callable[..., Result]
) -> list[Pending[Result]]:
    """The tree's shape follows the shard numbers, never the order in which tasks finish."""
    while len(level) > FAN_IN:
        level = [executor.submit(add, *parts) for parts in chunks(level, FAN_IN)]
    return level


def solve_router(executor: Executor, domains: Mapping[str, Weights], settings: Settings) -> Router:
    gpu = kind_of(settings.router).uses_gpu and settings.cluster.gpus_per_worker != 0
    return executor.submit_central(solve_stored, domains, settings, gpu=gpu).result()


def _partial_moments(rows: SomeRows) -> DomainMoments:
    features = rows.features()
    with threadpool_limits(1):
        return {view: Moments.of(each) for view, each in features.items() if view not in OF_ONE_ROW}


def _sum(*parts: DomainMoments) -> DomainMoments:
    return add_moments(parts)


def _gather(
    rows: int,
    in_scope: int,
    earlier: Weights | None,
    sample: _Sample,
    embedded: Collection[str],
    *parts: DomainMoments,
) -> Reduced:
    """The root of the tree: a domain's moments, added to any that it had."""
    added = add_moments(parts)
    counted = max((view.count for view in added.values()), default=0)
    if counted != in_scope:
        raise CfrError(f"The moments cover {counted} rows, and the domain has {in_scope}.")
    files = earlier.read() if earlier else {}
    old = load_moments(files) if files else {}
    moments, centres = add_moments([old, added]), {view: np.full(rows, -1) for view in added}
    sampled, own = sample.rows.features(), np.flatnonzero(~sample.out_of_scope)
    features = take(sampled, own)
    with threadpool_limits(1):
        for view in features.keys() & VIEWS:
            has, before = present(features[view]), old.get(view)
            regroup, at = None, own[has]
            if view in embedded:
                # An image's answer says too little about how it looks.
                labels = np.full(len(at), -1) if "image" in features else sample.labels[at]
                scale = added[view].count / len(at)
                regroup = _Grouping(features[view][has], labels, scale, before, sample.every_answer)
                groups, centres[view][sample.rows.positions[at]] = regroup.of_all()
                moments[view] = replace(moments[view], groups=groups)
            found = distance_quantiles(
                moments[view], sampled[view][at], sample.subjects[at], regroup
            )
            moments[view] = _with_limits(moments[view], found, before)
        for view in (added.keys() & VIEWS) - features.keys():  # Too rare to be in the sample.
            whole = Groups(np.array([float(added[view].count)]), added[view].mean[None])
            own_centre = _after(old.get(view), whole) if view in embedded else None
            moments[view] = _with_limits(
                replace(moments[view], groups=own_centre), np.empty(0), old.get(view)
            )
        moments = with_strangers(moments, take(sampled, sample.out_of_scope))
    return Reduced(dump_moments(moments) | dump_pins([load_pins(files)]), centres)


def _with_limits(moments: Moments, quantiles: np.ndarray, before: Moments | None) -> Moments:
    """The larger of the old and new quantiles, so that no more of the old rows are turned away."""
    known = [each for each in (quantiles, before.quantiles if before else ()) if len(each)]
    strangers = before.strangers if before else moments.strangers
    return replace(moments, quantiles=np.max(known or [quantiles], 0), strangers=strangers)


@dataclass(frozen=True)
class _Grouping:
    """Groups the sampled rows of one view, and counts them as if they were not a sample."""

    rows: np.ndarray
    labels: np.ndarray
    scale: float
    old: Moments | None
    every_answer: bool

    def of_all(self) -> tuple[Groups, np.ndarray]:
        """Return the old groups and the new, and each row's position among them."""
        return self._of(np.ones(len(self.rows), bool), FEWEST_ROWS_A_SUM)

    def __call__(self, kept: np.ndarray) -> Groups:
        """For cross-validation, which leaves a fifth of each group's rows out."""
        return self._of(kept, FEWEST_ROWS_A_SUM - 1)[0]

    def _of(self, kept: np.ndarray, fewest: int) -> tuple[Groups, np.ndarray]:
        rows = self.rows[kept]
        members = find_members(rows, self.labels[kept], fewest, every_answer=self.every_answer)
        new = groups_of(rows, members)
        groups = _after(self.old, Groups(new.counts * self.scale, new.centres))
        return groups, np.where(members < 0, -1, members + len(groups.counts) - len(new.counts))


def _after(old: Moments | None, new: Groups) -> Groups:
    return old.groups + new if old and old.groups else new


def chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
