"""Reducing: partial moments, tree-reduced into the RouterActor, which solves the router.

Moments are outputs of tasks, never effects on the actor, so a retry counts no row twice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.config.settings import RouterSettings
from cfr_ray.data.location import Location
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import CfrError
from cfr_ray.routing.familiarity import distance_quantiles
from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import (
    DomainMoments,
    Moments,
    PackedMoments,
    add_moments,
    dump_moments,
    load_moments,
)
from cfr_ray.routing.router import Router, kind_of
from cfr_ray.runtime.executor import Executor, Pending
from cfr_ray.stages.encoded_split import EncodedSplit, read_features

SHARDS_PER_PARTIAL = 64  # A partial is 128 MiB a view at width 4096, so each covers many rows.
FAN_IN = 4


def reduce_moments(
    executor: Executor, split: EncodedSplit, subjects: np.ndarray, earlier: Weights | None = None
) -> Pending[Files]:
    """The tree's shape follows the shard numbers, never the order in which tasks finish."""
    groups = _chunks(split.feature_files(), SHARDS_PER_PARTIAL)
    level = [executor.submit(_partial_moments, files) for files in groups]
    while len(level) > FAN_IN:
        level = [executor.submit(_sum, *parts) for parts in _chunks(level, FAN_IN)]
    sample, positions = split.sample()
    return executor.submit_central(
        _gather, len(split.rows), earlier, sample, subjects[positions], *level
    )


def solve_router(
    executor: Executor, domains: Mapping[str, Weights], settings: RouterSettings
) -> Router:
    gpu = kind_of(settings).uses_gpu
    return executor.submit_central(_solve, domains, settings, gpu=gpu).result()


def _partial_moments(files: Sequence[Location]) -> DomainMoments:
    features = read_features(files)
    with threadpool_limits(1):
        return {view: Moments.of(rows) for view, rows in features.items()}


def _sum(*parts: DomainMoments) -> DomainMoments:
    return add_moments(parts)


def _gather(
    rows: int,
    earlier: Weights | None,
    sample: Sequence[Location],
    subjects: np.ndarray,
    *parts: DomainMoments,
) -> Files:
    """The root of the tree: a domain's moments, added to any that it had."""
    moments = add_moments(parts)
    counted = max(view.count for view in moments.values())
    if counted != rows:
        raise CfrError(f"The moments cover {counted} rows, and the domain has {rows}.")
    old = load_moments(earlier.read()) if earlier else {}
    moments = add_moments([old, moments])
    features = read_features(sample)
    with threadpool_limits(1):
        for view in features.keys() & VIEWS:
            found = [distance_quantiles(moments[view], features[view], subjects)]
            found += [old[view].quantiles] if view in old else []
            # The larger of old and new, so that an extension turns no more of the old rows away.
            if known := [each for each in found if len(each)]:
                moments[view] = replace(moments[view], quantiles=np.max(known, 0))
    return dump_moments(moments)


def _solve(domains: Mapping[str, Weights], settings: RouterSettings, gpu: bool) -> Router:
    readers = {name: partial(_read, moments) for name, moments in domains.items()}
    return Router.solve(readers, settings, gpu=gpu)


def _read(moments: Weights) -> PackedMoments:
    return PackedMoments(moments.read())


def _chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
