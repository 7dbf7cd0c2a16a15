"""Checking one chunk of rows. Chunks are independent, so any process can take any of them."""

import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.columns import Columns
from cfr_ray.data.image_files import ImageFiles
from cfr_ray.data.layouts import no_answer, to_sample
from cfr_ray.data.location import Location
from cfr_ray.data.problems import Problem, Problems
from cfr_ray.data.reading import Chunk, Ignored, columns_of, read_chunks
from cfr_ray.data.rows import ROW, index_entry, subject_of
from cfr_ray.data.sample import Sample
from cfr_ray.data.sample_blocks import Block, MemoryBlock, write_block
from cfr_ray.data.sources import Source
from cfr_ray.errors import DataError


@dataclass(frozen=True)
class Scan:
    """One pass over one source."""

    source: Source
    settings: DataSettings
    answers: bool = True
    """Whether a row without an answer is a problem."""
    training: bool = False
    id: str = field(default_factory=lambda: os.urandom(8).hex())

    @property
    def is_local(self) -> bool:
        """Whether it reads this machine's disk."""
        root = self.settings.images
        return not self.source.location.scheme or bool(root and not Location.of(root).scheme)

    def chunks(self) -> Iterator[tuple["Scan", Chunk]]:
        return ((self, chunk) for chunk in read_chunks(self.source, self.settings))


@dataclass
class CheckedChunk:
    scan: Scan
    number: int
    size: int
    """How many rows it had, good or bad."""
    block: Block = MemoryBlock(b"")
    index: np.ndarray = field(default_factory=lambda: np.empty(0, ROW))
    """Of the good rows."""
    links: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    """For a row with several images, by its position: its first image paired with each other."""
    problems: Problems = field(default_factory=Problems)
    ignored: list[str] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)

    def apply_limits(self, inspect: Callable[..., None]) -> None:
        """Turn the rows that a method's `inspect` refuses into problems."""
        refused = []
        for position, data in enumerate(pickle.loads(self.block.read())):
            sample = pickle.loads(data)
            try:
                inspect(sample, answers=self.scan.training)
            except DataError as error:
                self.problems.add(Problem(sample.place, str(error)))
                self.links.pop(position, None)
                refused.append(position)
        self.index = np.delete(self.index, refused)


def check_chunk(scan: Scan, chunk: Chunk, folder: Location | None = None) -> CheckedChunk:
    """Go on past a bad row. The good samples are written to `folder`, or else returned."""
    checked = CheckedChunk(scan, chunk.number, len(chunk.rows))
    columns, label = columns_of(scan.source, scan.settings), scan.source.label
    images = _image_files(scan.id, scan.source, scan.settings.images)
    samples: list[Sample] = []
    entries = []
    for number, fields in map(pickle.loads, chunk.rows):
        if isinstance(fields, Ignored):
            checked.ignored.append(fields.name)
            continue
        place = f"{label} row {number}"
        try:
            if isinstance(fields, DataError):
                raise fields
            checked.keys.update(fields if scan.settings.columns else ())
            sample = to_sample(fields, columns, scan.settings.question, number, place)
            if not scan.source.holds(sample.images[0].name if sample.images else ""):
                continue
            _require_answer(scan, sample, fields, columns)
            found = [images.check(picture) for picture in sample.images]
        except DataError as error:
            checked.problems.add(Problem(place, str(error)))
            continue
        digests = [digest for _, digest in found]
        if len(digests) > 1:
            first, *others = map(subject_of, digests)
            checked.links[len(samples)] = [(first, other) for other in others]
        entries.append(index_entry(sample, digests, len(samples)))
        samples.append(replace(sample, images=tuple(p for p, _ in found)) if found else sample)
    if chunk.problem:
        checked.problems.add(chunk.problem)
    checked.index = np.array(entries, ROW)
    checked.block = write_block(samples, folder and folder / f"{scan.id}.{chunk.number}")
    return checked


def _require_answer(
    scan: Scan, sample: Sample, fields: dict[str, object], columns: Columns
) -> None:
    if scan.answers and not sample.answers:
        if scan.source.is_tree:
            raise DataError(f"no answer: {sample.id} is in no class folder")
        raise no_answer(fields, columns)


@lru_cache(4)
def _image_files(scan_id: str, source: Source, root: str | None) -> ImageFiles:
    """One for each pass, so that a process decodes an image once, however many rows show it."""
    return ImageFiles(source, root)
