"""Label Studio's JSON export: a task's `data`, and what its annotators chose or wrote."""

from typing import Any

from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import json_text
from cfr_ray.data.layouts.base import InnerRows


def read(row: Row) -> InnerRows | None:
    data, annotations = row.fields.get("data"), row.fields.get("annotations")
    if not (isinstance(data, dict) and isinstance(annotations, list)):
        return None
    if not all(isinstance(each, dict) and "result" in each for each in annotations):
        return None
    row.use("rows", "data")
    row.use("rows", "annotations")
    answers = [_answer(each["result"]) for each in annotations if not each.get("was_cancelled")]
    return [{key: row.fields[key] for key in row.unused()} | data | {"answers": answers}]


def _answer(results: Any) -> str:
    """Choices or typed text as they are, and regions as JSON."""
    results = results if isinstance(results, list) else []
    values = [each.get("value") for each in results if isinstance(each, dict)]
    if len(values) == 1 and isinstance(values[0], dict) and len(values[0]) == 1:
        (items,) = values[0].values()
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return ", ".join(items)
    return json_text(values, "annotation") if values else ""
