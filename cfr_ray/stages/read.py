"""Reading: parsing files, decoding their images, and applying the backbone's limits.

Files on this machine are read here, before any worker starts. Those in a bucket are read by tasks
where a cluster is named. The samples go to the cache, and only their index is kept in memory.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from cfr_ray.config.settings import Settings
from cfr_ray.data.advice import for_domain
from cfr_ray.data.checking import Checker, Reader
from cfr_ray.data.chunk_check import CheckedChunk, Scan, check_chunk
from cfr_ray.data.local_reader import read_on_all_cores
from cfr_ray.data.location import Location
from cfr_ray.data.reading import Chunk
from cfr_ray.data.sample import Sample
from cfr_ray.methods.base import Method, load_method
from cfr_ray.runtime import cache
from cfr_ray.runtime.adaptive import is_cluster_named
from cfr_ray.runtime.executor import Context


def reader(context: Context, settings: Settings, *, limits: bool = True) -> Reader:
    """For a `Checker`. Without `limits`, those of the backbone are not applied."""
    inspect = _Inspector(settings, limits)

    def read(scans: Sequence[Scan]) -> Iterator[CheckedChunk]:
        folder = context.scratch / "checked"
        if is_cluster_named() and not any(scan.is_local for scan in scans):
            return context.executor.map(scans, Scan.chunks, partial(_check, inspect, folder))
        return (_within_limits(inspect, each) for each in read_on_all_cores(scans, folder))

    return read


@contextmanager
def checking(
    context: Context, settings: Settings, name: str, *, limits: bool = True
) -> Iterator[Checker]:
    """Yield a checker for a domain's rows, with a progress bar. Then say which keys were read."""
    with context.progress.stage(f"{name}: checking") as advance:
        read = reader(context, settings, limits=limits)
        yield (checker := Checker(settings.reading, read, advance))
    if checker.usage.used:
        context.progress.note(f"{name}: read {checker.usage.summary}")


def warnings_of(checker: Checker, name: str, domains: Collection[str]) -> list[str]:
    """Its warnings and skipped rows. Their advice names the domain if there are others."""
    skipped = [f"Skipped {text}" for text in checker.problems.texts()]
    return [for_domain(text, name, domains) for text in checker.warnings + skipped]


def _check(
    inspect: "_Inspector", folder: Location, item: tuple[Scan, Chunk]
) -> Iterator[CheckedChunk]:
    yield _within_limits(inspect, check_chunk(*item, folder))


def _within_limits(inspect: "_Inspector", checked: CheckedChunk) -> CheckedChunk:
    if len(checked.index):  # A file with no good row needs no tokeniser.
        with cache.reachable():
            checked.apply_limits(inspect)
    return checked


@dataclass
class _Inspector:
    """The method's `inspect`. Its tokeniser is loaded when the first row needs it."""

    settings: Settings
    limits: bool

    def __call__(self, sample: Sample, *, answers: bool) -> None:
        if self.limits or self.settings.router.needs_backbone(images=bool(sample.images)):
            self._method.inspect(sample, answers=answers)

    @cached_property
    def _method(self) -> Method:
        return load_method(self.settings)
