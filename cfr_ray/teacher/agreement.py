"""Whether one of our answers agrees with the teacher's."""

import re
from typing import Any

from cfr_ray.data.call_text import calls_in
from cfr_ray.data.labels import key_of
from cfr_ray.evaluation.calls import makes_calls
from cfr_ray.evaluation.fields import FieldMatch
from cfr_ray.extraction.leaves import object_in

_FENCED = re.compile(r"```(?:json)?\n(.*)\n```", re.DOTALL)


def agrees(ours: str, theirs: str, *, is_label: bool = False) -> bool | None:
    """Return whether two answers agree, or None for prose, which only the judge can compare.

    Tool calls, spelled as text, agree by name and arguments. JSON agrees when all of its fields
    do. Labels agree when equal. `is_label` says that ours is from a closed set, such as a head's.
    """
    ours, theirs = ours.strip(), theirs.strip()
    if calls := calls_in(theirs):
        return makes_calls(ours, calls)
    if calls_in(ours) or not (ours and theirs):
        return False
    if (wanted := _json_in(theirs)) is not None:
        return FieldMatch.of(_as_object(ours), wanted, str.strip).f1 == 1
    if key_of(ours) == key_of(theirs):
        return True
    are_single_words = len(ours.split()) == len(theirs.split()) == 1 and theirs.isascii()
    return False if is_label or are_single_words else None


def _json_in(text: str) -> dict[str, Any] | None:
    return object_in(_as_object(text))


def _as_object(text: str) -> str:
    """Take JSON out of a Markdown fence, and make a list the one field of an object."""
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1].strip()
    return f'{{"": {text}}}' if text.startswith("[") else text
