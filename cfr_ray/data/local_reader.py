"""Checking chunks on this machine's cores, with no Ray."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain, starmap

from cfr_ray.data.chunk_check import CheckedChunk, Scan, check_chunk
from cfr_ray.data.location import Location
from cfr_ray.data.reading import Chunk
from cfr_ray.data.sample_blocks import Spool

_SECONDS_BEFORE_PROCESSES = 0.5
"""About what it takes to start them, so a small domain is done sooner without."""


def read_on_all_cores(
    scans: Sequence[Scan], folder: Location | None = None
) -> Iterator[CheckedChunk]:
    """The good samples go to `folder` or, without one, to a file that only this process has."""
    spool = Spool()
    chunks = ((*each, folder) for scan in scans for each in scan.chunks())
    for checked in _check_chunks(chunks):
        checked.block = checked.block if folder else spool.add(checked.block)
        yield checked


def _check_chunks(chunks: Iterator[tuple[Scan, Chunk, Location | None]]) -> Iterator[CheckedChunk]:
    deadline = time.monotonic() + _SECONDS_BEFORE_PROCESSES
    for checked in starmap(check_chunk, chunks):
        yield checked
        if time.monotonic() > deadline:
            break
    if following := next(chunks, None):
        import joblib  # Unlike multiprocessing, it never runs the caller's script again.

        calls = starmap(joblib.delayed(check_chunk), chain([following], chunks))
        yield from joblib.Parallel(-1, return_as="generator", batch_size=1)(calls)
