"""Stage 2: partial moments, tree-reduced into the RouterActor, which solves the router.

Moments are outputs of tasks, never effects on the actor, so a retry counts no row twice.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import ray
from threadpoolctl import threadpool_limits

from cfr_ray.data.location import Location
from cfr_ray.errors import CfrError
from cfr_ray.method import Files, Weights
from cfr_ray.pipeline.encoded_split import EncodedSplit, read_features
from cfr_ray.routing.familiarity import distance_quantiles
from cfr_ray.routing.moments import (
    DomainMoments,
    Moments,
    PackedMoments,
    add_moments,
    dump_moments,
    load_moments,
)
from cfr_ray.routing.router import Router
from cfr_ray.settings import RouterSettings

SHARDS_PER_PARTIAL = 64  # A partial is 128 MiB a view at width 4096, so each covers many rows.
FAN_IN = 4
_GPU_SHARE = 0.01


@ray.remote
def _partial_moments(files: Sequence[Location]) -> DomainMoments:
    features = read_features(files)
    with threadpool_limits(1):
        return {view: Moments.of(rows) for view, rows in features.items()}


@ray.remote
def _sum(*parts: DomainMoments) -> DomainMoments:
    return add_moments(parts)


def _read(moments: Weights) -> PackedMoments:
    return PackedMoments(moments.read())


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=3)
class RouterActor:
    """It keeps no state, so a restart loses nothing."""

    def gather(
        self,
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
            for view in set(features) - {"prompt"}:
                found = [distance_quantiles(moments[view], features[view], subjects)]
                found += [old[view].quantiles] if view in old else []
                if known := [each for each in found if len(each)]:  # Old rows stay welcome too.
                    moments[view] = replace(moments[view], quantiles=np.max(known, 0))
        return dump_moments(moments)

    def solve(self, domains: Mapping[str, Weights], settings: RouterSettings) -> Router:
        readers = {name: partial(_read, moments) for name, moments in domains.items()}
        return Router.solve(readers, settings, gpu=bool(ray.get_gpu_ids()))


def reduce_moments(
    split: EncodedSplit, subjects: np.ndarray, earlier: Weights | None
) -> Callable[[], Files]:
    """Begin, and return what waits for the moments.

    The tree's shape follows the shard numbers, never the order in which tasks finish.
    """
    level = [_partial_moments.remote(b) for b in _chunks(split.feature_files(), SHARDS_PER_PARTIAL)]
    while len(level) > FAN_IN:
        level = [_sum.remote(*parts) for parts in _chunks(level, FAN_IN)]
    sample, positions = split.sample()
    gather = _central_actor().gather
    return partial(
        _get, gather.remote(len(split.rows), earlier, sample, subjects[positions], *level)
    )


def solve_router(domains: Mapping[str, Weights], settings: RouterSettings) -> Router:
    on_gpu = settings.kind == "ridge" and ray.available_resources().get("GPU", 0) >= _GPU_SHARE
    # An actor on a GPU ends with its handle: even a share of that would block a trainer.
    actor = _new_actor(_GPU_SHARE) if on_gpu else _central_actor()
    router: Router = _get(actor.solve.remote(domains, settings))
    return router


def _central_actor() -> Any:
    context = ray.get_runtime_context()
    return _actor_of(context.get_node_id(), context.get_job_id())


@lru_cache(1)
def _actor_of(node: str, job: str) -> Any:
    """One for a whole job, since starting it takes longer than most solves."""
    return _new_actor(0)


def _new_actor(gpus: float) -> Any:
    return RouterActor.options(num_gpus=gpus).remote()  # type: ignore[attr-defined]


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, CfrError):
            raise error.cause from None
        raise


def _chunks(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
