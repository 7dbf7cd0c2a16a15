"""A JSON file that is one object: rows keyed by their ids, or in a list under a key."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from cfr_ray.data.advice import quoted
from cfr_ray.data.containers.coco import coco_rows
from cfr_ray.data.fields.columns import Columns, plain
from cfr_ray.data.fields.pictures import kind_of_file
from cfr_ray.data.fields.values import refuse_repeated
from cfr_ray.data.splits import split_name
from cfr_ray.errors import DataError

_MOST_KEYS = 100


def wrapped_rows(whole: dict[str, Any], columns: Columns) -> Iterator[Any] | None:
    """The rows within an object, or None if it is a row itself.

    The object's own plain values hold for all of its rows.
    """
    if (joined := coco_rows(whole)) is not None:
        return joined
    whole = whole | _keyed_pairs(whole)
    lists = {k: v for k, v in whole.items() if v and isinstance(v, list) and isinstance(v[0], dict)}
    objects = {key: value for key, value in whole.items() if isinstance(value, dict)}
    for key in whole:
        roles = columns.candidates((key,)).keys()
        if roles & {"question", "answer", "turns"} or ("image" in roles and key not in lists):
            return None
    shared = {
        key: None if isinstance(value, list | dict) or plain(key) == "id" else value
        for key, value in islice(whole.items(), _MOST_KEYS)
    }
    values = {key: value for key, value in shared.items() if value is not None}
    are_rows = any(_is_row(value, columns) for value in objects.values())
    if not (lists or are_rows or (len(objects) > 1 and not values)):
        return None
    refuse_repeated(whole)
    if with_rows := {key: items for key, items in lists.items() if _is_row(items[0], columns)}:
        return _listed(with_rows, shared)
    if are_rows or not lists:
        beside = {key: value for key, value in shared.items() if key not in objects}
        return (_with(beside | {"id": key}, value) for key, value in objects.items())
    if len(lists) > 1 and not all(map(split_name, lists)):
        raise DataError(f"several lists: {quoted(lists)}. Save the rows on their own")
    return _listed(lists, shared)


def _keyed_pairs(whole: dict[str, Any]) -> dict[str, list[Any]]:
    """Turn the `[text, label]` pairs under the names of splits into rows with keys."""
    splits = {
        key: items
        for key, items in whole.items()
        if isinstance(items, list) and items and isinstance(items[0], list) and split_name(key)
    }
    keys = _pair_keys([each for items in splits.values() for each in items if _is_pair(each)])

    def keyed(item: Any) -> Any:
        if not isinstance(item, list):
            return item
        names = keys if _is_pair(item) else [f"item {n}" for n in range(1, len(item) + 1)]
        return dict(zip(names, item, strict=True))

    return {key: [*map(keyed, items)] for key, items in splits.items()}


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2


def _pair_keys(pairs: list[list[Any]]) -> list[str]:
    """Where the label seems to come first, the keys name no role, so that the user chooses."""
    if pairs and kind_of_file(pairs[0][0]) == "image":
        return ["image", "answer"]
    first, second = ({str(pair[at]) for pair in pairs} for at in (0, 1))
    are_words = not any(" " in text for text in first) and any(" " in text for text in second)
    if len(first) < len(second) or (are_words and not any("?" in text for text in first)):
        return ["item 1", "item 2"]
    return ["question", "answer"]


def _listed(lists: dict[str, list[Any]], shared: dict[str, Any]) -> Iterator[Any]:
    shared = {key: value for key, value in shared.items() if key not in lists}
    for key, items in lists.items():
        own = {"split": key} if split_name(key) else {"key": key} if len(lists) > 1 else {}
        yield from (_with(shared | own, item) for item in items)


def _is_row(fields: dict[str, Any], columns: Columns) -> bool:
    roles = columns.candidates(tuple(fields)).keys()
    return bool(roles & {"question", "answer", "turns"}) or "paragraphs" in fields


def _with(shared: dict[str, Any], item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    return item | {key: value for key, value in shared.items() if key not in item}
