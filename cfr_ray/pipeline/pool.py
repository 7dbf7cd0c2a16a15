"""Ray Data's pool of actors, each with one loaded backbone, through which work streams."""

import logging
import pickle
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol, TypeVar

import ray.data

from cfr_ray.engine import Engine
from cfr_ray.errors import CfrError
from cfr_ray.method import load_method
from cfr_ray.process import collect_garbage_rarely, is_verbose
from cfr_ray.settings import Settings
from cfr_ray.workers import Workers

Result_co = TypeVar("Result_co", covariant=True)
_RETRIES = 3  # Ray's default is to try for ever.


class Work(Protocol[Result_co]):
    """One unit for an actor. Ray may run it twice, so all that it writes is its own."""

    def run(self, engine: Engine) -> Result_co: ...


class EncoderActor:
    def __init__(self, settings: Settings, workers: Workers) -> None:
        self._settings, self._workers = settings, workers

    @cached_property
    def _engine(self) -> Engine:
        collect_garbage_rarely()
        device = self._workers.take_device()
        return Engine(load_method(self._settings).runner(device), self._settings.generate)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        # Errors travel as values: Ray would bury them in its own.
        try:
            result = pickle.loads(row["work"]).run(self._engine)
        except (CfrError, OSError) as error:
            result = error
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            result = CfrError(
                "Out of memory. Lower encode.batch_size, generate.batch_size or "
                f"generate.max_experts. ({error})"
            )
        return {"index": row["index"], "result": pickle.dumps(result)}


def stream(settings: Settings, work: Sequence[Work[Result_co]]) -> Iterator[tuple[int, Result_co]]:
    """Yield each unit's index and result as it finishes, in no set order."""
    if not work:
        return
    verbose = is_verbose()
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.INFO if verbose else logging.CRITICAL)
    workers = Workers.plan(settings, settings.encode.workers, "encode.workers")
    units = [{"index": index, "work": pickle.dumps(unit)} for index, unit in enumerate(work)]
    size = min(workers.count, len(units))
    results = ray.data.from_items(units, override_num_blocks=min(len(units), 4096)).map(
        EncoderActor,
        fn_constructor_args=(settings, workers),
        # Work goes on with fewer actors, while nodes come up or after one is lost.
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=size, initial_size=size),
        num_cpus=workers.cpus,
        num_gpus=workers.gpus,
        max_restarts=_RETRIES,
        max_task_retries=_RETRIES,
    )
    for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for row in batch.to_pylist():
            result = pickle.loads(row["result"])
            if isinstance(result, Exception):
                raise result
            yield row["index"], result
