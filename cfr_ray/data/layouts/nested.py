"""Rows within a row, which share its other keys: SQuAD, or several questions on one image."""

from typing import Any

from cfr_ray.data.fields.columns import is_last_resort
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import refuse_repeated
from cfr_ray.data.layouts.base import InnerRows

_MAX_DEPTH = 3


def read(row: Row) -> InnerRows | None:
    if not all(map(is_last_resort, row.keys("question") + row.keys("answer"))):
        return None
    keys = [key for key in row.others() if _holds_rows(row, row.fields[key], _MAX_DEPTH)]
    if not keys:
        return None
    inner = [item for key in keys for item in _objects(row.use("rows", key))]
    for item in inner:
        refuse_repeated(item)
    shared = {key: row.fields[key] for key in row.unused()}
    return [row.sharing(shared, item) for item in inner]


def _objects(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) for item in items) else []


def _holds_rows(row: Row, value: Any, depth: int) -> bool:
    for item in _objects(value)[:8] if depth else ():
        roles = row.columns.candidates(tuple(item))
        if "turns" in roles or {"question", "answer"} <= roles.keys() or "question" in item:
            return True
        if any(_holds_rows(row, each, depth - 1) for each in item.values()):
            return True
    return False
