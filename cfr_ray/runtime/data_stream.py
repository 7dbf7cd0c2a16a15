"""Ray Data: items through steps in parallel CPU tasks, with back-pressure from whoever reads on."""

import logging
import pickle
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from cfr_ray.config.verbosity import is_verbose
from cfr_ray.errors import CfrError
from cfr_ray.runtime.executor import Step
from cfr_ray.runtime.process import cores
from cfr_ray.runtime.ray_session import on_this_node
from cfr_ray.runtime.resources import live_cpus

RETRIES = 3  # Ray's default is to try for ever.
TOKEN_CPUS = 0.01
"""A reservation that always finds room, and only keeps work off a head node that has no CPUs."""
_MOST_BLOCKS = 4096
_BYTES_IN_FLIGHT_PER_CPU = 2**28


@dataclass(frozen=True)
class _Failed:
    """A step's error, which travels on as work: Ray Data would wrap it in errors of its own."""

    error: Exception

    def run(self, model: object) -> NoReturn:
        raise self.error


def stream_blocks(
    items: Sequence[Any], steps: Sequence[Step], *, local: bool
) -> Generator[Any, None, None]:
    """Yield references to what the last step gives, so that its bytes never pass the driver."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.INFO if is_verbose() else logging.CRITICAL)
    rows = [{"item": pickle.dumps(item)} for item in items]
    data = ray.data.from_items(rows, override_num_blocks=min(len(rows), _MOST_BLOCKS))
    cpus, context = cores() if local else live_cpus(), data.context
    context.enable_progress_bars = False
    context.target_max_block_size = 1  # Each item is a block, so the next step can start on it.
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=cpus * _BYTES_IN_FLIGHT_PER_CPU
    )
    place = {"num_cpus": 0, "label_selector": on_this_node()} if local else {"num_cpus": TOKEN_CPUS}
    for number, step in enumerate(steps):
        data = data.map_batches(
            partial(_apply, step),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.TaskPoolStrategy(size=cpus),
            # Steps with the same options would be fused, and one task would get a whole file.
            max_retries=RETRIES + number,
            **place,
        )
    for bundle in data.iter_internal_ref_bundles():
        yield from bundle.block_refs


def items_of(block: Any) -> Iterator[Any]:
    return (pickle.loads(cell.as_buffer()) for cell in block["item"]) if len(block) else iter(())


def _apply(step: Step, block: Any) -> Iterator[Any]:
    import pyarrow as pa

    def results(item: Any) -> Iterator[Any]:
        try:
            yield from [item] if isinstance(item, _Failed) else step(item)
        except (CfrError, OSError) as error:
            yield _Failed(error)

    for item in items_of(block):
        for result in results(item):
            yield pa.table({"item": pa.array([pickle.dumps(result)], pa.large_binary())})
