"""Which pages of the key-value cache are in use, and which prefix each full one holds."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

PAGE = 16
"""Tokens in a page."""
_KEPT_SHARE = 0.25
"""Of the pages, how many may hold prefixes that nobody uses while others were never touched."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class CachedRow:
    """One row's place in the cache."""

    labels: list[Hashable]
    """What each token's keys and values depend on, besides the tokens before it."""
    read: int = 0
    """How many of its tokens the cache holds."""
    pages: list[int] = field(default_factory=list)
    _keys: list[bytes] = field(default_factory=list)

    def key(self, page: int) -> bytes:
        """Names all of the row up to this page's end."""
        for number in range(len(self._keys), page + 1):
            labels = repr(self.labels[number * PAGE : (number + 1) * PAGE]).encode()
            self._keys.append(hashlib.sha256(b"".join(self._keys[-1:]) + labels).digest())
        return self._keys[page]

    def slot(self, place: int) -> int:
        """Where its token at this place is, counted through all pages of the cache."""
        return self.pages[place // PAGE] * PAGE + place % PAGE


class Chunk(NamedTuple):
    row: CachedRow
    tokens: int
    """How many to read, from `row.read` on."""


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free: list[int] = []
        self._users: list[int] = []
        self._by_key: dict[bytes, int] = {}
        self._idle: dict[int, None] = {}
        """Full pages that nobody uses, the longest idle first."""
        self._keys: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users) - len(self._free) - len(self._idle)

    def skip_known(self, row: CachedRow) -> int:
        """Give a row the next pages that others have filled. Return how many tokens that saves.

        Its last token is always read, for the logits.
        """
        before = row.read
        while not row.read % PAGE and row.read + PAGE < len(row.labels):
            if (page := self._by_key.get(row.key(row.read // PAGE))) is None:
                break
            self._idle.pop(page, None)
            self._users[page] += 1
            row.pages.append(page)
            row.read += PAGE
        return row.read - before

    def grow(self, row: CachedRow, tokens: int) -> list[int]:
        """Make room for so many more tokens. Return the new pages."""
        new = [self._take() for _ in range(pages_for(row.read + tokens) - len(row.pages))]
        row.pages += new
        return new

    def filled(self, row: CachedRow, tokens: int) -> None:
        """Count so many more tokens as read, and offer the pages that they complete."""
        first, row.read = row.read // PAGE, row.read + tokens
        for number in range(first, row.read // PAGE):
            if (key := row.key(number)) not in self._by_key:
                self._by_key[key], self._keys[row.pages[number]] = row.pages[number], key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(
            pages
        ):  # A prefix's end is useless without its start, so it goes first.
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif len(self._users) < self.count and len(self._idle) <= _KEPT_SHARE * self.count:
            page = len(self._users)
            self._users.append(0)
        else:
            del self._idle[page := next(iter(self._idle))], self._by_key[self._keys.pop(page)]
        self._users[page] = 1
        return page
