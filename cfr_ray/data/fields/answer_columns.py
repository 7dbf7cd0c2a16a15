"""An answer that several columns make up: one for each field, or one for each label."""

from collections.abc import Callable
from typing import Any

from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.answers import answers_of, several_labels
from cfr_ray.data.fields.missing import free_keys
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty, json_text, listed, parsed, text_of, truth
from cfr_ray.data.problems import ColumnError


def keyed_answers(row: Row, rename: Callable[[Any], Any], *, has_reply: bool) -> tuple[str, ...]:
    """The accepted answers under the row's keys. `has_reply` says that its turns end in one."""
    keys = row.keys("answer")
    if keys and row.columns.names_several("answer", keys):
        return _labels(row, keys) if row.settings.lists == "labels" else _fields(row, keys)
    key = row.key("answer")
    if key is None:
        return ()
    if has_reply and is_empty(row.fields[key]):
        row.use("answer", key)
        return ()
    return answers_of(row, key, rename)


def one_hot_answer(row: Row) -> tuple[str, ...]:
    """The name of the column that holds 1, where all the row's free columns hold 0 or 1."""
    if "answer" in row.columns.mapped or "answer" in row.columns.candidates(tuple(row.fields)):
        return ()
    keys = free_keys(row)
    if len(keys) < 2 or any(truth(row.fields[key]) is None for key in keys):
        return ()
    row.usage.one_hot = True
    marked = [key for key in keys if truth(row.fields[key])]
    if len(marked) > 1 and row.settings.lists != "labels":
        raise ColumnError(
            f"several labels: {quoted(marked)} each hold 1. Pass {setting('lists', 'labels')} to "
            f"learn all their names, or {setting('columns.answer', marked[0])} to learn the zeros "
            "and ones of one column"
        )
    return _labels(row, keys)


def _labels(row: Row, keys: list[str]) -> tuple[str, ...]:
    """Columns of zeros and ones give their own names, and other columns give their values."""
    values = {key: value for key in keys if not is_empty(value := row.use("answer", key))}
    if any(truth(value) is None for value in values.values()):
        items = [item for value in values.values() for item in listed(value)]
        return (several_labels(row, [text_of(item, "label") for item in items]),)
    if names := [key.strip() for key, value in values.items() if truth(value)]:
        return (several_labels(row, names),)
    if not values:
        return ()
    if row.settings.none:
        return (row.settings.none,)
    raise ColumnError(
        f"no label: none of {quoted(keys)} holds 1. Pass {setting('none', 'none')} to teach such "
        "rows as out of scope"
    )


def _fields(row: Row, keys: list[str]) -> tuple[str, ...]:
    """One JSON object, without the fields that are empty."""
    values = {key.strip(): row.use("answer", key) for key in keys}
    if row.cells:
        values = {key: parsed(text_of(value, f"answer {key!r}")) for key, value in values.items()}
    filled = {key: value for key, value in values.items() if value == [] or not is_empty(value)}
    return (json_text(filled, "answer"),) if filled else ()
