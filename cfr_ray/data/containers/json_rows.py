"""Rows of a JSON file or of JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from cfr_ray.data.containers.base import MAX_ROW_CHARACTERS, Numbered
from cfr_ray.data.containers.json_wrapper import wrapped_rows
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.fields.values import DECODER, refuse_repeated
from cfr_ray.errors import DataError

MAX_FILE_CHARACTERS = 2**32
_TOO_LARGE = f"row too large: over {MAX_ROW_CHARACTERS // 2**20} MiB"
_BETWEEN_VALUES = re.compile(r"[\s\ufeff,]*")


def json_rows(text: TextIO, columns: Columns, *, lines: bool) -> Iterator[Numbered]:
    """`lines` is what the file's name promises. Its content decides."""
    first = ""
    while not first and (line := text.readline(MAX_ROW_CHARACTERS)):
        first = line.lstrip("\ufeff").strip()
    one_per_line = first.endswith("}") or (lines and first != "{")
    one_per_line &= not first.startswith("[")
    text.seek(0)
    if lines and one_per_line:
        return _lines(text)
    if len(whole := text.read(MAX_FILE_CHARACTERS + 1)) > MAX_FILE_CHARACTERS:
        raise DataError("file too large: a JSON document is over 4 GiB. Save it as JSON Lines")
    if (rows := wrapped_rows(_only_object(whole), columns)) is not None:
        return _numbered(rows)
    text.seek(0)
    return _lines(text) if one_per_line else _numbered(_values(whole))


def _only_object(whole: str) -> dict[str, Any]:
    """The file's value if that is a single object, and else an empty one."""
    if not whole.startswith("{", start := _skip(whole, 0)):
        return {}
    try:
        value, end = DECODER.raw_decode(whole, start)
    except (ValueError, RecursionError):
        return {}  # Reading it as rows will say what is wrong.
    return dict(value) if _skip(whole, end) == len(whole) else {}


def _lines(text: TextIO) -> Iterator[Numbered]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW_CHARACTERS)
            yield number, DataError(_TOO_LARGE)
        elif line := line.lstrip("\ufeff").strip().removesuffix(","):
            try:
                yield number, _fields(DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield number, DataError(_invalid(error))


def _values(whole: str) -> Iterator[Any]:
    """Read `[value, value]`, or values that follow one another. One is in memory at a time."""
    at, in_list = 0, False
    while (at := _skip(whole, at)) < len(whole):
        if whole[at] == ("]" if in_list else "["):
            at, in_list = at + 1, not in_list
            continue
        try:
            value, end = DECODER.raw_decode(whole, at)
        except (ValueError, RecursionError) as error:
            raise DataError(_invalid(error)) from None
        if end - at > MAX_ROW_CHARACTERS:
            raise DataError(_TOO_LARGE)
        yield value
        at = end
    if in_list:
        raise EOFError


def _skip(whole: str, at: int) -> int:
    between = _BETWEEN_VALUES.match(whole, at)
    return between.end() if between else at


def _invalid(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "not valid JSON: nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        line = f" on line {error.lineno}" if error.lineno > 1 else ""
        return f"not valid JSON: {error.msg} near {error.doc[error.pos :][:30]!r}{line}"
    return f"not valid JSON: {error}"


def _numbered(values: Iterator[Any]) -> Iterator[Numbered]:
    number = 0
    try:
        for number, value in enumerate(values, 1):
            yield number, _fields(value)
    except EOFError:
        raise DataError(f"not valid JSON: the file is cut off after row {number}") from None
    except DataError as error:
        in_a_row = str(error).startswith(("not valid JSON", _TOO_LARGE))
        raise DataError(f"{error}, in row {number + 1}") if in_a_row else error from None


def _fields(value: object) -> dict[str, Any] | DataError:
    if isinstance(value, DataError):
        return value
    if not isinstance(value, dict):
        return DataError("not a row: expected an object with keys, such as question and answer")
    try:
        refuse_repeated(value)
    except DataError as error:
        return error
    return value
