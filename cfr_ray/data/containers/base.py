"""What a reader of files yields."""

from dataclasses import dataclass
from typing import Any

from cfr_ray.errors import DataError

MAX_ROW_CHARACTERS = 64 * 2**20


@dataclass(frozen=True, slots=True)
class Unread:
    """Something in a source that gives no row, and that the user is told of."""

    what: str
    """In the plural, such as "files that are not images"."""
    example: str


@dataclass(frozen=True, slots=True)
class Notice:
    """A warning about how a whole source is read."""

    text: str


Numbered = tuple[int | str, dict[str, Any] | DataError | Unread | Notice]
"""A row's number, and its fields or what is wrong with it."""
