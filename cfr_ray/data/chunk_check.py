"""Checking one chunk of rows. Chunks are independent, so any process can take any of them."""

import os
import pickle
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.containers.base import Notice, Unread
from cfr_ray.data.containers.formats import has_only_text, pads_with_nulls
from cfr_ray.data.fields.ignored_keys import report_ignored
from cfr_ray.data.fields.pictures import kind_of_file, pictures_of
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.split_column import split_of
from cfr_ray.data.fields.to_sample import to_sample
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.image_files import ImageFiles
from cfr_ray.data.layouts.base import Dialogue
from cfr_ray.data.layouts.table import read_layout
from cfr_ray.data.location import Location
from cfr_ray.data.problems import ColumnError, Problem, Problems, RowWarning
from cfr_ray.data.reading import Chunk, columns_of, read_chunks
from cfr_ray.data.rows import ROW, index_entry, subject_of
from cfr_ray.data.sample import Sample, with_images
from cfr_ray.data.sample_blocks import Block, MemoryBlock, write_block
from cfr_ray.data.sources import Source
from cfr_ray.data.splits import TEST, TRAIN, kind_of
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
        chunks = read_chunks(self.source, self.settings, needs_answers=self.answers)
        return ((self, chunk) for chunk in chunks)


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
    unread: list[Unread] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    keys: set[str] = field(default_factory=set)
    """Gathered only if a setting names any."""

    def apply_limits(self, inspect: Callable[..., None]) -> None:
        """Turn the rows that a method's `inspect` refuses into problems."""
        refused = []
        for position, data in enumerate(pickle.loads(self.block.read())):
            sample = pickle.loads(data)
            try:
                inspect(sample, answers=self.scan.training)
            except RowWarning as warning:
                self.usage.note(str(warning), sample.place, str(warning))
            except DataError as error:
                self.problems.add(Problem(sample.place, str(error)))
                self.links.pop(position, None)
                refused.append(position)
        self.index = np.delete(self.index, refused)


def check_chunk(scan: Scan, chunk: Chunk, folder: Location | None = None) -> CheckedChunk:
    """Go on past a bad row. The good samples are written to `folder`, or else returned."""
    checked = CheckedChunk(scan, chunk.number, len(chunk.rows))
    reader = _RowChecker(checked)
    for number, fields in map(pickle.loads, chunk.rows):
        if isinstance(fields, Unread):
            checked.unread.append(fields)
        elif isinstance(fields, Notice):
            checked.usage.note(fields.text, scan.source.label, fields.text)
        else:
            reader.check(number, fields)
    if chunk.problem:
        checked.problems.add(chunk.problem)
    checked.index = np.array(reader.entries, ROW)
    checked.block = write_block(reader.samples, folder and folder / f"{scan.id}.{chunk.number}")
    return checked


class _RowChecker:
    def __init__(self, checked: CheckedChunk) -> None:
        self._checked, self._scan = checked, checked.scan
        source, settings = checked.scan.source, checked.scan.settings
        self._columns, self._label = columns_of(source, settings), source.label
        self._cells = has_only_text(source.location)
        self._padded = pads_with_nulls(source.location)
        self._images = _image_files(checked.scan.id, source, settings.images)
        self.samples: list[Sample] = []
        self.entries: list[tuple[int, ...]] = []

    def check(
        self, number: int | str, fields: dict[str, Any] | DataError, split: str = TRAIN
    ) -> None:
        """A row within row 3 is row 3.1."""
        checked, place = self._checked, f"{self._label} row {number}"
        try:
            if isinstance(fields, DataError):
                raise fields
            checked.keys.update(fields if self._columns.mapped or self._columns.template else ())
            row = Row(
                fields, self._columns, checked.usage, place, cells=self._cells, padded=self._padded
            )
            split, wanted = split_of(row) or split, self._scan.source.marked
            if isinstance(found := read_layout(row), Dialogue):
                checked.usage.marked[split] += 1
                if wanted in (None, split):
                    self._add(row, found, number)
                return
            for position, inner in enumerate(found, 1):
                self.check(f"{number}.{position}" if len(found) > 1 else number, inner, split)
        except DataError as error:
            checked.problems.add(
                Problem(place, str(error), of_columns=isinstance(error, ColumnError))
            )
        except RecursionError:
            checked.problems.add(Problem(place, "not valid JSON: nested too deeply"))

    def _add(self, row: Row, dialogue: Dialogue, number: int | str) -> None:
        scan = self._scan
        if scan.source.split is not None and not scan.source.holds(_first_path(row)):
            return
        sample = to_sample(row, dialogue, self._images, number, answers=scan.answers)
        found = [self._images.check(picture) for picture in sample.images]
        digests = [digest for pages in found for _, digest in pages]
        if len(digests) > 1:
            first, *others = map(subject_of, digests)
            self._checked.links[len(self.samples)] = [(first, other) for other in others]
        if found:
            sample = with_images(sample, [[page for page, _ in pages] for pages in found])
            name = sample.images[0].name
            if scan.training and TEST in map(kind_of, re.split(r"[/\\]", name)[:-1][-3:]):
                row.warn("test folder", f"{name} is in a test folder, and is trained on")
        for name in self._images.with_more_frames.intersection(p.name for p in sample.images):
            row.warn("frames", f"{name} has several frames, and only the first is read")
        report_ignored(row, sample, self._images)
        self.entries.append(index_entry(sample, digests, len(self.samples)))
        self.samples.append(sample)


def _first_path(row: Row) -> str:
    keys = row.keys("image") or [k for k in row.others() if kind_of_file(row.fields[k]) == "image"]
    return next((picture.name for key in keys for picture in pictures_of(row.fields[key])), "")


@lru_cache(4)
def _image_files(scan_id: str, source: Source, root: str | None) -> ImageFiles:
    """One for each pass, so that a process decodes an image once, however many rows show it."""
    return ImageFiles(source, root)
