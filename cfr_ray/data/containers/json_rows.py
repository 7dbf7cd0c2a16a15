"""Rows of a JSON file or of JSON Lines."""

from collections.abc import Iterator
from typing import Any, TextIO

from cfr_ray.data.containers.base import MAX_ROW_CHARACTERS, Numbered
from cfr_ray.data.containers.json_cursor import TOO_LARGE, Cursor, invalid
from cfr_ray.data.containers.json_wrapper import Wrapper
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.fields.values import DECODER, refuse_repeated
from cfr_ray.errors import DataError


def json_rows(text: TextIO, columns: Columns, *, lines: bool) -> Iterator[Numbered]:
    """`lines` is what the file's name promises. Its content decides."""
    first = ""
    while not first and (line := text.readline(MAX_ROW_CHARACTERS)):
        first = line.lstrip("\ufeff").strip()
    one_per_line = first.endswith("}") or (lines and first != "{")
    one_per_line &= not first.startswith("[")
    if not (lines and one_per_line) and (wrapper := Wrapper.of(text, columns)):
        return _numbered(wrapper.rows(text))
    text.seek(0)
    return _lines(text) if one_per_line else _numbered(_values(Cursor(text)))


def _lines(text: TextIO) -> Iterator[Numbered]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_CHARACTERS)
            yield number, DataError(TOO_LARGE)
        elif line := line.lstrip("\ufeff").strip().removesuffix(","):
            try:
                yield number, _fields(DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield number, DataError(invalid(error))


def _values(cursor: Cursor) -> Iterator[Any]:
    """Read `[value, value]`, or values that follow one another over several lines each."""
    while first := cursor.peek():
        yield from cursor.items() if first == "[" else [cursor.value()]


def _numbered(values: Iterator[Any]) -> Iterator[Numbered]:
    number = 0
    try:
        for number, value in enumerate(values, 1):
            yield number, _fields(value)
    except EOFError:
        raise DataError(f"not valid JSON: the file is cut off after row {number}") from None
    except DataError as error:
        in_a_row = str(error).startswith(("not valid JSON", TOO_LARGE))
        raise DataError(f"{error}, in row {number + 1}") if in_a_row else error from None


def _fields(value: object) -> dict[str, Any] | DataError:
    if not isinstance(value, dict):
        return DataError("not a row: expected an object with keys, such as question and answer")
    try:
        refuse_repeated(value)
    except DataError as error:
        return error
    return value
