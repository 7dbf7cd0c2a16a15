"""Questions and their answers side by side, as in the columns that pandas' `to_json` writes."""

from typing import Any

from cfr_ray.data.fields.columns import matching
from cfr_ray.data.fields.row import Row
from cfr_ray.data.layouts.base import InnerRows


def read(row: Row) -> InnerRows | None:
    if asked := row.keys("question"):
        positions, keys = _positions(row.fields[asked[0]]), row.unused()
    elif asked := matching(tuple(row.fields), "questions"):  # The other keys are shared.
        positions, keys = _positions(row.fields[asked[0]]), asked + row.keys("answer")
    else:
        return None
    if not positions or any(_positions(row.fields[key]) != positions for key in keys):
        return None
    if not all(isinstance(row.fields[asked[0]][at], str | None) for at in positions):
        return None
    columns = {key: row.use("rows", key) for key in keys}
    if asked[0] not in row.columns.candidates((asked[0],)).get("question", ()):
        columns["question"] = columns.pop(asked[0])
    shared = {key: row.fields[key] for key in row.unused()}
    return [shared | {key: column[at] for key, column in columns.items()} for at in positions]


def _positions(column: Any) -> list[Any]:
    if isinstance(column, list):
        return list(range(len(column)))
    return list(column) if isinstance(column, dict) else []
