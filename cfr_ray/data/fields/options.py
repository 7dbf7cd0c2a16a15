"""The options of a multiple-choice row, and the option that its answer names."""

import re
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from cfr_ray.data.advice import setting
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.ignored_keys import list_inner
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.fields.values import is_empty, is_number, parsed, text_of
from cfr_ray.errors import DataError

_COLUMN = re.compile(r"(?:(option|opt|op|choice|ending)(?:([a-j])|(\d))|([a-j]))")
_LABEL = re.compile(r"[(\[]?([A-Za-z]|\d\d?)[).:\]]\s*$")
_LABELLED = re.compile(r"[(\[]?([A-Za-z])[).:\]]")
# How a number was read: surely, or by a guess where it is both an option's text and a position.
_POSITION, _TEXT, _PAST_THE_END, _GUESS = "position", "text", "past the end", "?"


@dataclass(frozen=True)
class Options:
    row: Row
    texts: dict[str, str]
    """By label. A text with no label stands as it is."""
    first: int = 0
    """The number of the first option."""
    are_numbers: bool = False

    def __str__(self) -> str:
        return "\n".join(
            f"{label}. {text}" if label and not _has_label(text, label) else text
            for label, text in self.texts.items()
            if text
        )

    def as_listed_in(self, question: str) -> "Options | None":
        """These options under the question's own labels, if it lists them already."""
        labelled = {}
        for label, text in self.texts.items():
            if not text:
                continue
            if text not in question:
                return None
            if label and not _has_label(text, label):
                before = (
                    question[max(0, m.start() - 8) : m.start()]
                    for m in re.finditer(re.escape(text), question)
                )
                if not (found := next(filter(None, map(_LABEL.search, before)), None)):
                    return None
                label = found[1]
            labelled[label] = text
        return Options(self.row, labelled, self.first, self.are_numbers)

    def named_by(self, answer: Any) -> Any:
        """A position becomes its option's label. Any other answer stays as it is."""
        text, mode = text_of(answer, "answer"), self.row.settings.option_number
        labels, texts = list(self.texts), list(self.texts.values())
        if mode == "text" or "" in labels or (mode == "auto" and text in labels):
            return answer
        if not re.fullmatch(r"\d{1,3}", text, re.ASCII):
            if re.fullmatch("[A-Z]", text) and text not in (*labels, *texts):
                raise DataError(f"no such option: the answer is {text}, of {len(labels)} options")
            return answer
        at = int(text) - {"auto": self.first, "from-0": 0, "from-1": 1}[mode]
        fits, seen = 0 <= at < len(texts), self.row.usage.option_numbers
        if mode == "auto" and text in texts:
            as_position = fits and type(answer) is int and not self.are_numbers
            if not fits or texts[at] != text:
                seen.add((_POSITION if as_position else _TEXT) + _GUESS * fits)
            return labels[at] if as_position else answer
        if not fits:
            seen.update([_PAST_THE_END] * (mode == "auto" and at == len(texts)))
            raise DataError(f"no such option: the answer is {text}, of {len(labels)} options")
        seen.add(_POSITION)
        return labels[at]


def _has_label(text: str, label: str) -> bool:
    return bool((match := _LABELLED.match(text)) and match[1].upper() == label.upper())


def options_of(row: Row) -> Options | None:
    keys = row.keys("options")
    if len(keys) > 1 and "options" in row.columns.mapped:
        return _lettered(row, [row.use("options", key) for key in keys])
    if (key := row.key("options")) is None:
        return _from_columns(row)
    value = parsed(row.fields[key])
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        names = dict.fromkeys(name for item in value for name in item)
        value = {name: [item.get(name) for item in value] for name in names}
    if isinstance(value, dict):
        if isinstance(value.get("text"), list) and isinstance(value.get("label"), list):
            list_inner(row, key, value, {"text", "label"})
            value = dict(zip(map(str, value["label"]), value["text"], strict=False))
        if not all(len(str(label)) <= 2 for label in value):
            return None
    row.use("options", key)
    if is_empty(value):
        return None
    if isinstance(value, dict):
        return Options(row, {str(k): text_of(v, f"option {k}") for k, v in value.items()})
    if isinstance(value, list):
        return _lettered(row, value)
    return Options(row, {"": text_of(value, "options")})


def _lettered(row: Row, values: list[Any], first: int = 0) -> Options:
    while values and is_empty(values[-1]):
        values = values[:-1]
    texts = [text_of(value, "option") for value in values]
    labels = ascii_uppercase if len(texts) <= 26 else map(str, range(first, first + len(texts)))
    return Options(row, dict(zip(labels, texts, strict=False)), first, any(map(is_number, values)))


def _from_columns(row: Row) -> Options | None:
    keys, first, are_bare = _option_columns(tuple(row.fields))
    if not keys or not row.columns.ignored.isdisjoint(map(plain, keys)):
        return None
    if not {*keys} <= {*row.unused()} - {*row.keys("question"), *row.keys("answer")}:
        return None
    if are_bare and keys[0].islower():  # In a sum, a and b are its terms.
        answers = [row.fields[key] for key in row.keys("answer")]
        if not all(is_empty(a) or plain(str(a)[:9]) in map(plain, keys) for a in answers):
            return None
    options = _lettered(row, [row.use("options", key) for key in keys], first)
    return options if options.texts else None


@lru_cache(256)
def _option_columns(keys: tuple[str, ...]) -> tuple[list[str], int, bool]:
    """Such as A, B, C or option_1, option_2: in order, with the first's number, and if bare."""
    found = {key: match for key in keys if (match := _COLUMN.fullmatch(plain(key)))}
    ends = {match[2] or match[3] or match[4]: key for key, match in found.items()}
    run = "".join(sorted(ends))
    if len(run) < 2 or len(run) < len(found) or run[0] not in "a01":
        return [], 0, False
    if run not in "abcdefghij 0123456789":
        return [], 0, False
    return [ends[end] for end in run], int(run[0] == "1"), not any(m[1] for m in found.values())


def doubt_about_numbers(usage: Usage) -> tuple[str, bool] | None:
    """What a whole domain shows of its answers' numbers, and whether that refuses it."""
    seen = usage.option_numbers
    ways = {way.rstrip(_GUESS) for way in seen}
    if _PAST_THE_END in seen:
        advice = setting("option_number", "from-1")
        return f"the options seem to be counted from 1. Pass {advice} if they are", True
    if len(ways) > 1 or (seen and seen.isdisjoint({_POSITION, _TEXT})):
        likely = "from-0" if _POSITION in seen or ways == {_POSITION} else "text"
        return (
            "unclear answers: a number may be an option's position or its text. "
            f"Pass {setting('option_number', likely)} to say which (from-0, from-1 or text)"
        ), len(ways) > 1
    return None
