"""Cutting a source into chunks of parsed rows, which can then be checked side by side."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.columns import Columns
from cfr_ray.data.images import SUFFIXES as IMAGE_SUFFIXES
from cfr_ray.data.json_rows import Numbered, json_rows
from cfr_ray.data.location import Location
from cfr_ray.data.problems import Problem
from cfr_ray.data.sources import Source
from cfr_ray.data.table_rows import csv_rows, parquet_rows, xlsx_rows
from cfr_ray.errors import DataError

# Chunks start small, so that a small file still fills every core, and grow to cut the overhead.
_FEWEST_ROWS, _MOST_ROWS, _GROWTH = 64, 4096, 8
_MOST_BYTES = 16 * 2**20


@dataclass(frozen=True, slots=True)
class Ignored:
    """A file in a class folder that is no image."""

    name: str


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one source."""

    number: int
    rows: list[bytes]
    """Each is a pickle of the row's number, and its fields, a `DataError` or an `Ignored`."""
    problem: Problem | None = None
    """Why the file cannot be read beyond these rows."""


def columns_of(source: Source, settings: DataSettings) -> Columns:
    return Columns({} if source.is_tree else {str(k): v for k, v in settings.columns.items()})


def read_chunks(source: Source, settings: DataSettings) -> Iterator[Chunk]:
    """Yield at least one chunk. The cuts depend on the file's content alone."""
    where, columns = source.location, columns_of(source, settings)
    rows: list[bytes] = []
    number = done = size = 0
    message = None
    try:
        for row in _tree(where) if source.is_tree else _file(where, settings, columns):
            full = min(max(done // _GROWTH, _FEWEST_ROWS), _MOST_ROWS)
            if len(rows) >= full or size >= _MOST_BYTES:
                yield Chunk(number, rows)
                number, done, rows, size = number + 1, done + len(rows), [], 0
            rows.append(_pickled(row))
            size += len(rows[-1])
    except UnicodeError as error:
        message = (
            f"not {settings.encoding.upper()} text: {error}. Save it as UTF-8, or name its "
            "encoding, as in --set data.encoding=cp1252 or utf-16"
        )
    except OSError as error:
        message = f"unreadable file: {error}"
    except DataError as error:
        message = str(error)
    yield Chunk(number, rows, Problem(source.label, message, whole_file=True) if message else None)


def _pickled(row: tuple[int, object]) -> bytes:
    try:
        return pickle.dumps(row)
    except RecursionError:
        return pickle.dumps((row[0], DataError("not valid JSON: nested too deeply")))


def _file(location: Location, settings: DataSettings, columns: Columns) -> Iterator[Numbered]:
    with location.open() as file:
        if location.suffix == ".parquet":
            yield from parquet_rows(file, columns)
        elif location.suffix == ".xlsx":
            yield from xlsx_rows(file, columns)
        else:
            text = io.TextIOWrapper(file, settings.encoding)
            if location.suffix in (".csv", ".tsv"):
                yield from csv_rows(text, columns)
            else:
                yield from json_rows(text, lines=location.suffix != ".json")


def _tree(root: Location) -> Iterator[Numbered | tuple[int, Ignored]]:
    """A row for each image, whose answer is the name of its top folder."""
    number, pending = 0, [root]
    while pending:
        files, folders = pending.pop().entries()
        pending += reversed(folders)
        for file in files:
            path = file.path.removeprefix(f"{root.path}/")
            if file.suffix in IMAGE_SUFFIXES:
                number += 1
                label = path.partition("/")[0] if "/" in path else None
                yield number, {"id": path, "image": path, "answer": label}
            else:
                yield number, Ignored(path)
