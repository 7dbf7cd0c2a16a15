"""A JSON file that is one object: rows keyed by their ids, or in a list under a key."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TextIO

from cfr_ray.data.advice import quoted
from cfr_ray.data.containers.json_cursor import Cursor
from cfr_ray.data.fields.columns import Columns, plain
from cfr_ray.data.splits import kind_of
from cfr_ray.errors import DataError

_MOST_KEYS = 100


@dataclass
class Wrapper:
    lists: dict[str, bool] = field(default_factory=dict)
    """The keys that hold objects in a list, and whether those have a row's usual keys."""
    objects: int = 0
    keyed: bool = False
    """Whether an object directly under a key has a row's usual keys."""
    shared: dict[str, Any] = field(default_factory=dict)
    """Its own keys, which hold for all of its rows."""

    @classmethod
    def of(cls, text: TextIO, columns: Columns) -> "Wrapper | None":
        """None if the file's first value is a row itself, or is not its only one."""
        cursor, found = Cursor(text), cls()
        try:
            if cursor.peek() != "{":
                return None
            for key in cursor.names():
                if not found._survey(key, cursor, columns):
                    return None
        except (DataError, EOFError):
            # Among rows, the second pass says which one is broken.
            return found if found.keyed or found.lists else None
        is_all_objects = found.objects > 1 and all(v is None for v in found.shared.values())
        return (
            found if not cursor.peek() and (found.lists or found.keyed or is_all_objects) else None
        )

    def _survey(self, key: str, cursor: Cursor, columns: Columns) -> bool:
        roles = columns.candidates((key,)).keys()
        if roles & {"question", "answer", "turns"}:
            return False
        if cursor.peek() != "[":
            value = cursor.value()
            if isinstance(value, dict):
                self.objects += 1
                self.keyed = self.keyed or _is_row(value, columns)
        else:
            items = cursor.items()
            value = [*islice(items, 1)]
            if value and isinstance(value[0], dict):
                self.lists[key] = _is_row(value[0], columns)
                value = None
            for _ in items:
                pass
        if "image" in roles and key not in self.lists:
            return False
        if len(self.shared) < _MOST_KEYS:
            is_plain = not isinstance(value, list | dict) and plain(key) != "id"
            self.shared[key] = value if is_plain else None
        return True

    def rows(self, text: TextIO) -> Iterator[Any]:
        lists = {key for key, has_rows in self.lists.items() if has_rows}
        if not (lists or self.keyed):
            lists = set(self.lists)
            if len(lists) > 1:
                raise DataError(f"several lists: {quoted(self.lists)}. Save the rows on their own")
        others = self.shared.items()
        shared = {k: v for k, v in others if (k not in lists if lists else v is not None)}
        cursor = Cursor(text)
        for key in cursor.names():
            if key in lists:
                own = {"split": key} if kind_of(key) else {"key": key} if len(lists) > 1 else {}
                yield from (_with(shared | own, item) for item in cursor.items())
            elif cursor.peek() == "[":
                for _ in cursor.items():
                    pass
            elif isinstance(value := cursor.value(), dict) and not lists:
                yield _with(shared | {"id": key}, value)


def _is_row(fields: dict[str, Any], columns: Columns) -> bool:
    roles = columns.candidates(tuple(fields)).keys()
    return bool(roles & {"question", "answer", "turns"}) or "paragraphs" in fields


def _with(shared: dict[str, Any], item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    return item | {key: value for key, value in shared.items() if key not in item}
