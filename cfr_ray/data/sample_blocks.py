"""Where checked samples wait until they are encoded, so that memory does not grow with them."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol

import numpy as np

from cfr_ray.data.images import Picture
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample

_OPEN_BLOCKS = 4


class Block(Protocol):
    """The good samples of one chunk, as a pickled list of their pickles."""

    def read(self) -> bytes: ...


@dataclass(frozen=True)
class MemoryBlock:
    data: bytes

    def read(self) -> bytes:
        return self.data


def write_block(samples: Sequence[Sample], file: Location | None) -> Block:
    """With a `file`, embedded images go into a second one beside it: text is read without them."""
    if file is None:
        return MemoryBlock(_pickled(samples))
    if any(picture.data is not None for sample in samples for picture in sample.images):
        samples = _move_images(samples, file.parent / f"{file.name}.images")
    file.write(_pickled(samples))
    return file


def _pickled(samples: Sequence[Sample]) -> bytes:
    return pickle.dumps([pickle.dumps(sample) for sample in samples])


def _move_images(samples: Sequence[Sample], file: Location) -> list[Sample]:
    spans: dict[bytes, tuple[int, int]] = {}
    with file.create() as images:

        def moved(picture: Picture) -> Picture:
            if picture.data is None:
                return picture
            if picture.data not in spans:
                spans[picture.data] = len(picture.data), images.tell()
                images.write(picture.data)
            return replace(picture, data=None, uri=str(file), span=spans[picture.data])

        return [replace(sample, images=tuple(map(moved, sample.images))) for sample in samples]


class Spool:
    """Blocks on this process's disk. The file has no name, so not even a kill leaves it behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, block: Block) -> Block:
        offset, size = self.file.tell(), self.file.write(block.read())
        self.file.flush()
        return _SpooledBlock(self, size, offset)


@dataclass(frozen=True)
class _SpooledBlock:
    spool: Spool
    size: int
    offset: int

    def read(self) -> bytes:
        return os.pread(self.spool.file.fileno(), self.size, self.offset)


@dataclass(frozen=True, eq=False)
class StoredSamples:
    """Some samples, by where they are. Iterating reads them, without their image files."""

    blocks: dict[int, Block]
    places: np.ndarray
    """[samples, 2]: the number of each one's block, and its position there."""

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[Sample]:
        opened = lru_cache(_OPEN_BLOCKS)(lambda number: pickle.loads(self.blocks[number].read()))
        return (pickle.loads(opened(number)[at]) for number, at in self.places.tolist())

    def read(self) -> list[Sample]:
        """All of them, reading each block once."""
        order = np.argsort(self.places[:, 0], kind="stable")
        found = list(StoredSamples(self.blocks, self.places[order]))
        return [found[index] for index in np.argsort(order)]
