"""Reading: CPU tasks parse files and decode images, and an encoder adds the backbone's limits.

The samples go to the cache, and only their index comes back to the driver.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from cfr_ray.config.settings import Settings
from cfr_ray.data.checking import Reader
from cfr_ray.data.chunk_check import CheckedChunk, Scan, check_chunk
from cfr_ray.data.location import Location
from cfr_ray.data.reading import Chunk
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context
from cfr_ray.runtime.loaded_model import LoadedModel


@dataclass(frozen=True)
class _ApplyLimits:
    checked: CheckedChunk

    def run(self, model: LoadedModel) -> CheckedChunk:
        inspect = model.method.inspect
        with cache.reachable():
            self.checked.apply_limits(inspect)
        return self.checked


def _check(folder: Location, item: tuple[Scan, Chunk]) -> Iterator[_ApplyLimits]:
    yield _ApplyLimits(check_chunk(*item, folder))


def reader(context: Context, settings: Settings) -> Reader:
    """For a `Checker`."""

    def read(scans: Sequence[Scan]) -> Iterator[CheckedChunk]:
        check, local = partial(_check, context.scratch / "checked"), any(s.is_local for s in scans)
        return context.executor.stream(settings, scans, Scan.chunks, check, local=local)

    return read
