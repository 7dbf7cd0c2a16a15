"""A JSON answer as its leaves: the values that are neither objects nor lists."""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

Path = tuple[str | int, ...]
"""Keys, and positions in lists."""
MAX_DEPTH = 32


def object_in(text: str) -> dict[str, Any] | None:
    """The object that this text spells. None for any other text, or one that nests too deeply."""
    if not text.lstrip().startswith("{"):
        return None
    try:
        found: dict[str, Any] = json.loads(text, parse_float=Decimal, parse_constant=str)
    except (ValueError, RecursionError):
        return None
    return found if _is_shallow(found, MAX_DEPTH) else None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """In the order in which they are written."""
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, step))
    else:
        yield path, value


def spelled(path: Path, *, positions: bool = True) -> str:
    """Such as `items[0].price` or, without `positions`, `items[].price`."""
    steps = (
        f".{step}" if isinstance(step, str) else f"[{step if positions else ''}]" for step in path
    )
    return "".join(steps).removeprefix(".")


def _is_shallow(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(each, levels - 1) for each in inner)
