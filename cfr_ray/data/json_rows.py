"""Rows of a JSON array or of JSON Lines, read a piece at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from cfr_ray.errors import DataError

MAX_ROW_CHARACTERS = 64 * 2**20
Numbered = tuple[int, dict[str, Any] | DataError]
"""A row's number, and its fields or what is wrong with it."""

_CHUNK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_TOO_LARGE = f"row too large: over {MAX_ROW_CHARACTERS // 2**20} MiB"


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        repeated = next(
            key for key, first in zip(keys, [*fields, None], strict=False) if key != first
        )
        fields[REPEATED] = repeated
    return fields


REPEATED = "\0repeated"
# A float keeps its spelling, so that 1.50 stays 1.50. NaN is how pandas writes "missing".
DECODER = json.JSONDecoder(
    parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_unique, strict=False
)


def json_rows(text: TextIO, *, lines: bool) -> Iterator[Numbered]:
    """`lines` is what the file's name promises. Its first line has the last word."""
    first = ""
    while not first and (line := text.readline(MAX_ROW_CHARACTERS)):
        first = line.lstrip("\ufeff").strip()
    text.seek(0)
    one_per_line = first.endswith("}") or (lines and first != "{")
    return _lines(text) if one_per_line and not first.startswith("[") else _values(text)


def _lines(text: TextIO) -> Iterator[Numbered]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
            yield number, DataError(_TOO_LARGE)
        elif line := line.lstrip("\ufeff").strip().removesuffix(","):
            try:
                yield number, _fields(DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield number, DataError(_invalid(error))


def _values(text: TextIO) -> Iterator[Numbered]:
    """Read `[value, value]`, or values that follow one another over several lines each."""
    buffer, at, number, in_array = "", 0, 0, False
    while True:
        at = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
        if at == len(buffer):
            buffer, at = text.read(_CHUNK), 0
            if buffer:
                continue
            if in_array:
                raise DataError(f"not valid JSON: the file is cut off after row {number}")
            return
        if buffer[at] in (",]" if in_array else "["):
            in_array = buffer[at] != "]"
            at += 1
            continue
        try:
            value, at = DECODER.raw_decode(buffer, at)
        except (ValueError, RecursionError) as error:
            pending = len(buffer) - at
            cut_off = isinstance(error, json.JSONDecodeError) and (
                error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            )
            if cut_off and pending > MAX_ROW_CHARACTERS:
                raise DataError(f"{_TOO_LARGE}, in row {number + 1}") from None
            if not (cut_off and (more := text.read(max(_CHUNK, pending)))):
                raise DataError(f"{_invalid(error)}, in row {number + 1}") from None
            buffer, at = buffer[at:] + more, 0
        else:
            number += 1
            yield number, _fields(value)


def _fields(value: object) -> dict[str, Any] | DataError:
    if not isinstance(value, dict):
        return DataError("not a row: expected an object with keys, such as question and answer")
    if REPEATED in value:
        return DataError(f"repeated key: {value[REPEATED]!r} is given twice")
    return value


def _invalid(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "not valid JSON: nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg} near {error.doc[error.pos :][:30]!r}"
    return f"not valid JSON: {error}"
