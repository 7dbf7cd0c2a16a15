"""Reading a JSON text one value at a time, so that a large file is never whole in memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from cfr_ray.data.containers.base import MAX_ROW_CHARACTERS
from cfr_ray.data.fields.values import DECODER
from cfr_ray.errors import DataError

TOO_LARGE = f"row too large: over {MAX_ROW_CHARACTERS // 2**20} MiB"
_CHUNK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")


class Cursor:
    def __init__(self, text: TextIO) -> None:
        text.seek(0)
        self._text, self._buffer, self._at = text, "", 0

    def peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer):
                return self._buffer[self._at]
            self._buffer, self._at = self._text.read(_CHUNK), 0
            if not self._buffer:
                return ""

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            rest = len(self._buffer) - self._at
            try:
                value, end = DECODER.raw_decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                cut_off = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                )
                if cut_off and rest > MAX_ROW_CHARACTERS:
                    raise DataError(TOO_LARGE) from None
                if not (cut_off and self._read_more(rest)):
                    raise DataError(invalid(error)) from None
            else:  # A number near the end of the buffer may go on.
                if end < len(self._buffer) - 2 or not self._read_more(rest):
                    self._at = end
                    return value

    def items(self) -> Iterator[Any]:
        """The values of the array that begins here."""
        for _ in self._members("[", "]"):
            yield self.value()

    def names(self) -> Iterator[str]:
        """The keys of the object that begins here. Read each one's value before asking for more."""
        for _ in self._members("{", "}"):
            if not (isinstance(key := self.value(), str) and self.skip(":")):
                raise DataError("not valid JSON: expected a key and a colon")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self.skip(opening)
        while not self.skip(closing):
            if not self.peek():
                raise EOFError
            if not self.skip(","):
                yield

    def _read_more(self, rest: int) -> bool:
        if more := self._text.read(max(_CHUNK, rest)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def invalid(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "not valid JSON: nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg} near {error.doc[error.pos :][:30]!r}"
    return f"not valid JSON: {error}"
