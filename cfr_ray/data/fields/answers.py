"""What a row's answer is, and whether it should be learned."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from cfr_ray.data.advice import setting
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.ignored_keys import LABEL_NAMES, list_inner
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.fields.values import (
    is_empty,
    is_number,
    json_text,
    listed,
    parsed,
    text_of,
    truth,
)
from cfr_ray.data.labels import OUT_OF_SCOPE, SEPARATOR, joined_labels, key_of, labels_in
from cfr_ray.data.problems import ColumnError
from cfr_ray.errors import DataError

_LABELS = re.compile("(labels?|tags|categories|classes|intents|topics|findings)$")
_BESIDE_AN_ANSWER = re.compile("answer(start|end|id|confidence)|confidence|start|end")
_UNFILLED = re.compile(r"<ref-object>|<bbox>(?![^<]*</bbox>)")


def answers_of(row: Row, key: str, rename: Callable[[Any], Any]) -> tuple[str, ...]:
    """The accepted answers, with the one to learn first. `rename` is applied to each."""
    value, lists, what = row.use("answer", key), row.settings.lists, f"answer {key!r}"
    if isinstance(value, str) and value[:1] == "[" and _spells_a_list(row, key, value):
        value = parsed(value)
    if value == []:  # Where a list holds answers or labels, an empty one holds none.
        is_answer = lists == "json" or (lists == "auto" and not plain(key).endswith("answers"))
        row.usage.list_answers.update(["empty"] * is_answer)
        return ("[]",) if is_answer else ()
    if lists != "json":
        value = _without_spans(row, key, value)
    if lists == "labels" and isinstance(value, str):
        value = re.split("[,;|]", value)
    if not isinstance(value, list | dict):
        return (text,) if (text := text_of(rename(value), what)) else ()
    if isinstance(value, list) and is_empty(value) and not _is_structure(row, key, value):
        return ()
    if _is_multi_hot(row, key, value):
        value = _multi_hot_names(row, key, list(value))
    if lists == "json" or isinstance(value, dict) or _is_structure(row, key, value):
        return (json_text(value, what),)
    texts = [text for item in value if (text := text_of(rename(item), what))]
    if lists == "labels":
        return (several_labels(row, texts),) if texts else ()
    counts = Counter(texts)
    row.usage.list_answers.add("accepted")
    if lists == "auto" and 1 < len(texts) == len(counts) and _LABELS.search(plain(key)):
        raise ColumnError(
            f"several labels: {key!r} holds {len(texts)}. Pass {setting('lists', 'labels')} to "
            "learn them all. If any one of them is right, set it to accepted"
        )
    return tuple(dict.fromkeys([max(counts, key=counts.__getitem__), *texts])) if texts else ()


def doubt_about_lists(usage: Usage) -> str | None:
    """An empty list among lists of texts suggests that each list is one answer."""
    if usage.list_answers != {"empty", "accepted"}:
        return None
    return (
        "some answers are [], and of each other list only one text is learned. "
        f"Pass {setting('lists', 'json')} to learn every list whole"
    )


def in_or_out_of_scope(row: Row, accepted: tuple[str, ...]) -> tuple[str, ...]:
    """The answers, or `OUT_OF_SCOPE` for a row whose answer is the one that `data.none` names."""
    if not (accepted and (none := row.settings.none)):
        return accepted
    labels = labels_in(accepted[0]) if row.settings.lists == "labels" else accepted[:1]
    if key_of(none.strip()) not in map(key_of, labels):
        return accepted
    if len(labels) > 1:
        raise DataError(f"labels that contradict each other: {none!r} means out of scope")
    return (OUT_OF_SCOPE,)


def _is_multi_hot(row: Row, key: str, value: Any) -> bool:
    """Whether it has a 0 or a 1 for each label. The numbers of two labels may be 0 and 1 too."""
    lists = row.settings.lists
    if not (lists == "labels" or (lists == "auto" and _LABELS.search(plain(key)))):
        return False
    flags = [*map(truth, value)] if isinstance(value, list) else []
    is_pair = lists == "auto" and len(flags) == 2
    return None not in flags and (is_pair or len(flags) > len(set(flags)))


def _multi_hot_names(row: Row, key: str, flags: list[Any]) -> list[Any]:
    """The labels that are marked, where another key lists the names of all."""
    lists = {k: listed(row.fields[k]) for k in row.others() if LABEL_NAMES.fullmatch(plain(k))}
    for other, names in lists.items():
        if len(names) == len(flags) and row.settings.lists == "labels":
            row.use("answer", other)
            return [name for name, flag in zip(names, flags, strict=True) if truth(flag)]
    text = f"multi-hot labels: {key!r} holds a 0 or a 1 for each label"
    as_labels = setting("lists", "labels")
    for other, names in lists.items():
        if len(names) == len(flags):
            raise ColumnError(f"{text}. Pass {as_labels} to learn their names from {other!r}")
        if len(names) == sum(map(bool, map(truth, flags))):
            advice = f"{setting('columns.answer', other)} {as_labels}"
            raise ColumnError(f"{text}. Pass {advice} to learn their names")
    raise ColumnError(
        f"{text}, and no names. Pass {setting('lists', 'json')} to learn the list as it is. To "
        "learn the labels, list their names in its place, or give each label a column"
    )


def several_labels(row: Row, labels: list[str]) -> str:
    if any(SEPARATOR in label for label in labels):
        row.warn("comma", "a comma and a space divide labels, so within one the space is dropped")
    return joined_labels(re.sub(", +", ",", label) for label in labels)


def _spells_a_list(row: Row, key: str, text: str) -> bool:
    """JSON text under a singular name is an answer to learn. Python's quotes show pandas' work."""
    if row.settings.lists != "auto" or plain(key).endswith("s"):
        return True
    return row.cells and text.startswith(("['", "[{'"))


def _without_spans(row: Row, key: str, value: Any) -> Any:
    """VQA lists {"answer": …}, and SQuAD gives each text with its position."""
    if isinstance(value, list):
        return [
            _without_spans(row, key, each) if isinstance(each, dict) else each for each in value
        ]
    if isinstance(value, dict):
        keys = [name for name in value if not _BESIDE_AN_ANSWER.fullmatch(plain(name))]
        if keys == ["answer"] or (keys == ["text"] and len(value) > 1):
            list_inner(row, key, value, keys)
            return value[keys[0]]
    return value


def _is_structure(row: Row, key: str, items: list[Any]) -> bool:
    if any(isinstance(item, list | dict) for item in items):
        return True
    if row.settings.lists != "auto" or len(items) < 2 or not all(map(is_number, items)):
        return False
    if plain(key).endswith("answers") and len({*map(str, items)}) == len(items) > 3:
        row.warn(
            "numbers",
            f"each number in {key!r} counts as an accepted answer. "
            f"Pass {setting('lists', 'json')} if together they are one answer, such as a box",
        )
    return not (plain(key).endswith("answers") or _LABELS.search(plain(key)))


def rating_of(row: Row, reply: str | None) -> tuple[str, bool] | None:
    """The key that says whether the row's reply is a good one, and what it says."""
    answers = row.keys("answer")
    keys = row.keys("weight")
    if "answer" not in row.columns.mapped and (reply or len(answers) > 1):
        labels = (key for key in answers if plain(key) == "label")
        keys += [key for key in labels if reply is None or truth(reply) is None]
    for key in keys:
        if (good := truth(row.fields[key])) is not None:
            row.use("weight", key)
            return key, good
    return None


def refuse_placeholders(text: str) -> None:
    """ms-swift keeps boxes under `objects`, and fills them in as each model spells them."""
    if "<" in text and (match := _UNFILLED.search(text)):
        raise DataError(
            f"unfilled placeholder: {match[0]} would be learned as it stands. Write each bbox and "
            "each object's name into the text"
        )
