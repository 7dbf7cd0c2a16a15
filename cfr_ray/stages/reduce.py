"""Reducing: partial moments, tree-reduced into the RouterActor, which solves the router.

Moments are outputs of tasks, never effects on the actor, so a retry counts no row twice.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import CfrError
from cfr_ray.routing.conversation import LAST_TURN
from cfr_ray.routing.familiarity import distance_quantiles
from cfr_ray.routing.groups import find_groups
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
)
from cfr_ray.routing.pins import dump_pins, load_pins
from cfr_ray.routing.router import Router, kind_of, solve_stored
from cfr_ray.runtime.executor import Executor, Pending, Result
from cfr_ray.stages.encoded_split import EncodedSplit, read_features

SHARDS_PER_PARTIAL = 64  # A partial is 128 MiB a view at width 4096, so each covers many rows.
FAN_IN = 4
OF_ONE_ROW = ("earlier", "topic", "detail", LAST_TURN)
"""The columns of a row's features that get no moments."""


@dataclass(frozen=True)
class _Sampled:
    """Some thousands of a domain's rows, or all if they are fewer."""

    files: Sequence[Location]
    subjects: np.ndarray
    labels: np.ndarray


def reduce_moments(
    executor: Executor,
    split: EncodedSplit,
    subjects: np.ndarray,
    earlier: Weights | None = None,
    *,
    embedded: Collection[str] = (),
    labels: np.ndarray | None = None,
) -> Pending[Files]:
    """The `embedded` views get groups, which follow the answers' `labels` where those suit."""
    groups = chunks(split.feature_files(), SHARDS_PER_PARTIAL)
    level = sum_to_a_few(executor, [executor.submit(_partial_moments, f) for f in groups], _sum)
    files, positions = split.sample()
    labels = np.full(len(subjects), -1) if labels is None else labels
    sample = _Sampled(files, subjects[positions], labels[positions])
    return executor.submit_central(_gather, len(split.rows), earlier, sample, embedded, *level)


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


def _partial_moments(files: Sequence[Location]) -> DomainMoments:
    features = read_features(files)
    with threadpool_limits(1):
        return {view: Moments.of(rows) for view, rows in features.items() if view not in OF_ONE_ROW}


def _sum(*parts: DomainMoments) -> DomainMoments:
    return add_moments(parts)


def _gather(
    expected: int,
    earlier: Weights | None,
    sample: _Sampled,
    embedded: Collection[str],
    *parts: DomainMoments,
) -> Files:
    """The root of the tree: a domain's moments, added to any that it had."""
    moments = add_moments(parts)
    counted = max(view.count for view in moments.values())
    if counted != expected:
        raise CfrError(f"The moments cover {counted} rows, and the domain has {expected}.")
    files = earlier.read() if earlier else {}
    old = load_moments(files) if files else {}
    added, moments = moments, add_moments([old, moments])
    features = read_features(sample.files)
    with threadpool_limits(1):
        for view in features.keys() & VIEWS:
            has, before = present(features[view]), old.get(view)
            rows, regroup = features[view][has], None
            if view in embedded:
                # An image's answer says too little about how it looks.
                labels = sample.labels[has] if "image" not in features else np.full(len(rows), -1)
                regroup = partial(_groups, rows, labels, added[view].count / len(rows), before)
                moments[view] = replace(moments[view], groups=regroup(np.ones(len(rows), bool)))
            found = [distance_quantiles(moments[view], rows, sample.subjects[has], regroup)]
            # The larger of old and new, so that an extension turns no more of the old rows away.
            if known := [q for q in found + ([before.quantiles] if before else []) if len(q)]:
                moments[view] = replace(moments[view], quantiles=np.max(known, 0))
    for view in set(embedded) & (added.keys() - features.keys()):  # Too rare to be in the sample.
        whole = Groups(np.array([float(moments[view].count)]), moments[view].mean[None])
        moments[view] = replace(moments[view], groups=whole)
    return dump_moments(moments) | dump_pins([load_pins(files)])


def _groups(
    rows: np.ndarray, labels: np.ndarray, scale: float, old: Moments | None, kept: np.ndarray
) -> Groups:
    """Of the rows that are kept, counted as if they were not a sample, beside any old groups."""
    found = find_groups(rows[kept], labels[kept], FEWEST_ROWS_A_SUM - (not kept.all()))
    found = Groups(found.counts * scale, found.centres)
    return old.groups + found if old and old.groups else found


def chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
