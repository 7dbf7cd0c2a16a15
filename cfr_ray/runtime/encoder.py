"""Ray Data: items go through CPU tasks, and then to a pool of actors that hold the model."""

import logging
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray.data

from cfr_ray.config.settings import Settings
from cfr_ray.config.verbosity import is_verbose
from cfr_ray.errors import CfrError
from cfr_ray.runtime import resources
from cfr_ray.runtime.executor import Step
from cfr_ray.runtime.gpu_wait import announce_wait
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.process import collect_garbage_rarely, cores
from cfr_ray.runtime.ray_session import is_private, on_this_node
from cfr_ray.runtime.resources import RETRIES, TOKEN_CPUS, Workers

_MOST_BLOCKS = 4096
_BYTES_IN_FLIGHT_PER_CORE = 2**28
_ONE_AT_A_TIME: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}


@dataclass(frozen=True)
class _Failed:
    """An error of ours. It travels on as a result, since Ray Data would wrap it in its own."""

    error: Exception


class Encoder:
    """An actor of the pool. It loads the model once, and runs each `Work` that it is given."""

    def __init__(self, settings: Settings, workers: Workers) -> None:
        collect_garbage_rarely()
        self._settings, self._workers = settings, workers
        self._model: LoadedModel | None = None

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from _apply(block, self._run)

    def _run(self, work: Any) -> Iterator[Any]:
        self._model = self._model or LoadedModel(self._settings, self._workers.take_device())
        yield self._model.run(work)


def through_steps(items: Sequence[Any], steps: Sequence[Step], *, local: bool) -> ray.data.Dataset:
    """A data set of what the steps make of the items. With `local`, they run on this node."""
    logging.getLogger("ray.data").setLevel(logging.INFO if is_verbose() else logging.CRITICAL)
    rows = [{"item": pickle.dumps(item)} for item in items]
    data = ray.data.from_items(rows, override_num_blocks=min(len(rows), _MOST_BLOCKS))
    data.context.enable_progress_bars = False
    data.context.target_max_block_size = (
        1  # Each item is a block, so the next step can start on it.
    )
    place: dict[str, Any] = {"num_cpus": 1}  # On a cluster, this lets the autoscaler add nodes.
    if local or is_private():  # A head node offers Ray no CPUs, so we count its cores ourselves.
        pool = ray.data.TaskPoolStrategy(size=cores())
        place = {"num_cpus": 0, "label_selector": on_this_node(), "compute": pool}
        data.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=cores() * _BYTES_IN_FLIGHT_PER_CORE
        )
    for number, step in enumerate(steps):
        # Steps with the same options would be fused, and one task would then get a whole file.
        retries = RETRIES + number
        data = data.map_batches(
            _apply, fn_args=[step], max_retries=retries, **place, **_ONE_AT_A_TIME
        )
    return data


def through_encoders(data: ray.data.Dataset, settings: Settings, most: int) -> ray.data.Dataset:
    """A data set of the results of its `Work`, from at most so many encoders."""
    workers = Workers.plan(settings, settings.encode.workers, "encode.workers")
    largest = min(workers.count, most)
    first = largest if settings.encode.workers else min(largest, resources.room_now(settings))
    announce_wait(workers.reserved_gpus())
    return data.map_batches(
        Encoder,
        fn_constructor_args=(settings, workers),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=largest, initial_size=first),
        num_cpus=TOKEN_CPUS,  # Ray Data hangs if actors leave no CPU to the tasks that feed them.
        num_gpus=workers.reserved_gpus(),
        scheduling_strategy="DEFAULT" if workers.gpus else "SPREAD",
        max_restarts=RETRIES,
        max_task_retries=RETRIES,
        **_ONE_AT_A_TIME,
    )


def results_of(data: ray.data.Dataset) -> Iterator[Any]:
    for block in data.iter_batches(prefetch_batches=0, **_ONE_AT_A_TIME):
        for result in _items_of(block):
            if isinstance(result, _Failed):
                raise result.error
            yield result


def _items_of(block: pa.Table) -> Iterator[Any]:
    return (pickle.loads(cell.as_buffer()) for cell in block["item"]) if len(block) else iter(())


def _apply(block: pa.Table, step: Step) -> Iterator[pa.Table]:
    def results(item: Any) -> Iterator[Any]:
        try:
            yield from [item] if isinstance(item, _Failed) else step(item)
        except (CfrError, OSError) as error:
            yield _Failed(error)

    for item in _items_of(block):
        for result in results(item):
            yield pa.table({"item": pa.array([pickle.dumps(result)], pa.large_binary())})
