"""Cutting a source into chunks of parsed rows, which can then be checked side by side."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.advice import setting
from cfr_ray.data.containers.base import Numbered
from cfr_ray.data.containers.formats import file_rows
from cfr_ray.data.containers.image_folders import ANSWER_KEYS, COLUMNS, folder_rows
from cfr_ray.data.containers.label_names import with_card_names
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.layouts import label_studio
from cfr_ray.data.problems import Problem
from cfr_ray.data.sources import Source
from cfr_ray.errors import DataError

# Chunks start small, so that a small file still fills every core, and grow to cut the overhead.
_FEWEST_ROWS, _MOST_ROWS, _GROWTH = 64, 4096, 8
_MOST_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one source."""

    number: int
    rows: list[bytes]
    """Each is a pickle of the row's number, and its fields, or what is said in their place."""
    problem: Problem | None = None
    """Why the file cannot be read beyond these rows."""


def columns_of(source: Source, settings: DataSettings) -> Columns:
    if source.is_tree:
        return Columns(settings.model_copy(update={"columns": COLUMNS}), ANSWER_KEYS)
    return Columns(settings)


def read_chunks(source: Source, settings: DataSettings, *, needs_answers: bool) -> Iterator[Chunk]:
    """Yield at least one chunk. The cuts depend on the file's content alone."""
    rows: list[bytes] = []
    number = done = size = 0
    message = None
    try:
        for row in _rows(source, settings, needs_answers):
            full = min(max(done // _GROWTH, _FEWEST_ROWS), _MOST_ROWS)
            if len(rows) >= full or size >= _MOST_BYTES:
                yield Chunk(number, rows)
                number, done, rows, size = number + 1, done + len(rows), [], 0
            rows.append(_pickled(row))
            size += len(rows[-1])
    except UnicodeError as error:
        message = (
            f"not {settings.encoding.upper()} text: {error}. Save it as UTF-8, or pass "
            f"{setting('encoding', 'cp1252')} or whichever it has, such as utf-16"
        )
    except OSError as error:
        message = f"unreadable file: {error}"
    except DataError as error:
        message = str(error)
    yield Chunk(number, rows, Problem(source.label, message, whole_file=True) if message else None)


def _rows(source: Source, settings: DataSettings, needs_answers: bool) -> Iterator[Numbered]:
    where, columns = source.location, columns_of(source, settings)
    if source.is_tree:
        answer = settings.columns.get("answer", "")
        return folder_rows(where, columns, answer=answer, needs_answers=needs_answers)
    rows = label_studio.with_controls(lambda: file_rows(where, columns))
    return rows if source.passed_as else with_card_names(rows, where, columns)


def _pickled(row: Numbered) -> bytes:
    try:
        return pickle.dumps(row)
    except RecursionError:
        return pickle.dumps((row[0], DataError("not valid JSON: nested too deeply")))
