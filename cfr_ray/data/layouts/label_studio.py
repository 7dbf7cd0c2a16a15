"""Label Studio's JSON export: a task's `data`, and what its annotators chose or wrote."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from cfr_ray.data.containers.base import Numbered
from cfr_ray.data.fields.ignored_keys import list_inner
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty, json_text
from cfr_ray.data.layouts.base import InnerRows
from cfr_ray.errors import DataError

_CONTROLS = "\0controls"
"""The key under which a task is given the names of all the controls in its file."""


def with_controls(read_rows: Callable[[], Iterator[Numbered]]) -> Iterator[Numbered]:
    """Give each task its file's controls, so that a task with one filled is read like the rest."""
    controls: list[str] | None = None
    for number, row in read_rows():
        if isinstance(row, dict) and _is_task(row):
            controls = _controls(read_rows()) if controls is None else controls
            row[_CONTROLS] = controls
        yield number, row


def read(row: Row) -> InnerRows | None:
    if not _is_task(row.fields):
        return None
    data, annotations = row.use("rows", "data"), row.use("rows", "annotations")
    controls, answers = row.fields.get(_CONTROLS, []), []
    for annotation in annotations:
        if annotation.get("was_cancelled"):
            row.usage.leave_out("annotations (cancelled)", has_value=True)
            continue
        list_inner(row, "annotations", annotation, {"result", "was_cancelled"})
        results = _results(annotation)
        for result in results:
            list_inner(row, "annotations.result", result, {"value", "from_name", "to_name", "type"})
        answers.append(_fields(results, controls) if len(controls) > 1 else _answer(results))
    shared = {key: row.fields[key] for key in row.unused() if key != _CONTROLS}
    return [row.sharing(shared, data | {"answers": answers})]


def _is_task(fields: dict[str, Any]) -> bool:
    annotations = fields.get("annotations")
    if not (isinstance(fields.get("data"), dict) and isinstance(annotations, list)):
        return False
    return all(isinstance(each, dict) and "result" in each for each in annotations)


def _results(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    results = annotation["result"] if isinstance(annotation["result"], list) else []
    return [each for each in results if isinstance(each, dict)]


def _controls(rows: Iterator[Numbered]) -> list[str]:
    names: set[str] = set()
    with suppress(DataError):  # The other pass reports it, after the rows that come before it.
        for _, row in rows:
            for annotation in row["annotations"] if isinstance(row, dict) and _is_task(row) else ():
                results = [] if annotation.get("was_cancelled") else _results(annotation)
                names.update(str(each["from_name"]) for each in results if each.get("from_name"))
    return sorted(names)


def _answer(results: list[dict[str, Any]]) -> str:
    """Choices or typed text as they are, and regions as JSON."""
    values = [each.get("value") for each in results]
    if len(values) == 1 and isinstance(values[0], dict) and len(values[0]) == 1:
        (items,) = values[0].values()
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return ", ".join(items)
    return json_text(values, "annotation") if values else ""


def _fields(results: list[dict[str, Any]], controls: list[str]) -> str:
    """One JSON object, with a field for each control that is filled."""
    fields = {}
    for name in controls:
        values = [_content(each.get("value")) for each in results if each.get("from_name") == name]
        if values:
            fields[name] = values[0] if len(values) == 1 else values
    return json_text(fields, "annotation") if fields else ""


def _content(value: Any) -> Any:
    """What `{"choices": ["red"]}` or `{"rating": 4}` holds. A region stays whole."""
    filled = [each for each in value.values() if not is_empty(each)] if type(value) is dict else []
    if len(filled) != 1:
        return value
    if isinstance(filled[0], list) and all(isinstance(item, str) for item in filled[0]):
        return ", ".join(filled[0])
    return filled[0]
