"""A stored test set's rows, read again where they are needed."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

from cfr_ray.data.chunk_check import CheckedChunk, Scan
from cfr_ray.data.local_reader import read_on_all_cores
from cfr_ray.data.rows import Rows
from cfr_ray.methods.base import load_method
from cfr_ray.registry.manifest import Release, StoredTest


def read_again(release: Release, test: StoredTest) -> Rows | None:
    """None if its files have gone or changed."""

    def within_limits(scans: Sequence[Scan]) -> Iterator[CheckedChunk]:
        for checked in read_on_all_cores(scans):
            if len(checked.index):  # Files that have gone need no tokeniser.
                checked.apply_limits(method().inspect)
            yield checked

    # It takes seconds to load, and matters only if rows past its limits were skipped.
    method = cache(partial(load_method, release.manifest.settings))
    return test.read_again(read_on_all_cores) or test.read_again(within_limits)
