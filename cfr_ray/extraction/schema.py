"""The JSON schema that a domain's training answers have in common.

Beside the standard keywords, a string has `x-seen`: how often its values were in the input.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from cfr_ray.data.fields.values import DECODER, json_text
from cfr_ray.extraction.leaves import Path, leaves

Schema = dict[str, Any]
_SEEN = "x-seen"
_MOST_KEYS = 256
"""An object with more is a mapping, whose keys are data. It may then have any."""
_PIECE = re.compile(r"[\u2e80-\u9fff]|[^\W\d_\u2e80-\u9fff]+|\d+|\S")
_FEWEST_VALUES, _ALWAYS, _MOSTLY = 30, 0.98, 0.8
_MOST_SPAN_CHARACTERS = 60_000
"""Of all copied fields together. A longer input is not worth its grammar's time."""
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


class Seen(NamedTuple):
    values: int
    spans: int
    """How many were a run of the input's words, numbers and signs, to the letter."""
    found: int
    """How many were anywhere in the input, in any letter case."""
    longest: int
    """In words, numbers and signs."""

    def share(self, count: int) -> float:
        return count / self.values if self.values >= _FEWEST_VALUES else 0.0


def schema_of(value: Any, source: str) -> Schema:
    """The schema of one answer. `source` is the text of its question."""
    schema: Schema = {"type": [_TYPES.get(type(value), "number")]}
    if isinstance(value, dict):
        schema["properties"] = {key: schema_of(inner, source) for key, inner in value.items()}
        schema |= {"required": list(value), "additionalProperties": False}
    elif isinstance(value, list):
        for inner in value:
            own = schema_of(inner, source)
            schema["items"] = merged(schema["items"], own) if "items" in schema else own
    elif isinstance(value, str) and value:
        pieces = len(_PIECE.findall(value))
        schema[_SEEN] = Seen(1, int(_is_span(value, source)), int(is_in(value, source)), pieces)
    return schema


def merged(first: Schema, second: Schema) -> Schema:
    """The schema that fits what either fits. A key is required only if both require it."""
    both = first | second | {"type": sorted({*first["type"], *second["type"]})}
    if "items" in first and "items" in second:
        both["items"] = merged(first["items"], second["items"])
    if _SEEN in first and _SEEN in second:
        one, other = Seen(*first[_SEEN]), Seen(*second[_SEEN])
        counts = one.values + other.values, one.spans + other.spans, one.found + other.found
        both[_SEEN] = Seen(*counts, max(one.longest, other.longest))
    if "object" in first["type"] and "object" in second["type"]:
        for keyword in ("properties", "required", "additionalProperties"):
            both.pop(keyword, None)
        both |= _merged_objects(first, second)
    return both


def in_schemas_order(text: str, schema: Schema) -> str:
    """The answer with its keys in the schema's order, which is the only one that is generated."""

    def ordered(value: Any, own: Schema) -> Any:
        if isinstance(value, list):
            return [ordered(inner, own.get("items", {})) for inner in value]
        if not isinstance(value, dict) or "properties" not in own:
            return value
        known = own["properties"]
        keys = [
            *(key for key in known if key in value),
            *(key for key in value if key not in known),
        ]
        return {key: ordered(value[key], known.get(key, {})) for key in keys}

    given = DECODER.decode(text)
    wanted = ordered(given, schema)
    return text if repr(wanted) == repr(given) else json_text(wanted, "answer")


def for_input(schema: Schema, source: str) -> Schema:
    """A plain schema, in which a field that was always copied must be a span of this input."""
    room = _MOST_SPAN_CHARACTERS

    def plain(own: Schema) -> Schema:
        nonlocal room
        made = {key: value for key, value in own.items() if key != _SEEN}
        if "items" in own:
            made["items"] = plain(own["items"])
        if "properties" in own:
            made["properties"] = {key: plain(inner) for key, inner in own["properties"].items()}
        seen = Seen(*own.get(_SEEN, (0, 0, 0, 0)))
        is_copied = seen.share(seen.spans) >= _ALWAYS and {*own["type"]} <= {"string", "null"}
        longest = 2 * seen.longest + 2  # New values may be longer than any so far.
        if is_copied and (spans := _spans(source, longest, room)):
            room -= sum(map(len, spans))
            made["enum"] = [*spans, "", *[None] * ("null" in own["type"])]
        return made

    return plain(schema)


def invented(answer: Any, schema: Schema, source: str) -> Iterator[bool]:
    """For each leaf: whether its field is mostly copied, while this value is not in the input."""
    for path, value in leaves(answer):
        seen = Seen(*_at(schema, path).get(_SEEN, (0, 0, 0, 0)))
        is_mostly_copied = seen.share(seen.found) >= _MOSTLY
        yield is_mostly_copied and isinstance(value, str) and not is_in(value, source)


def is_in(value: str, source: str) -> bool:
    return value.casefold() in source.casefold()


def dumped(schema: Schema | None) -> str | None:
    return None if schema is None else json.dumps(schema, ensure_ascii=False)


def _merged_objects(first: Schema, second: Schema) -> Schema:
    """A new key goes after the one that it follows in `second`."""
    if "properties" not in first or "properties" not in second:
        return {}
    old, new = first["properties"], second["properties"]
    keys, previous = list(old), None
    for key in new:
        if key not in old:
            keys.insert(0 if previous is None else keys.index(previous) + 1, key)
        previous = key
    if len(keys) > _MOST_KEYS:
        return {}
    properties = {
        key: merged(old[key], new[key]) if key in old and key in new else old.get(key) or new[key]
        for key in keys
    }
    required = [key for key in first["required"] if key in second["required"]]
    return {"properties": properties, "required": required, "additionalProperties": False}


def _at(schema: Schema, path: Path) -> Schema:
    for step in path:
        schema = (
            schema.get("items", {})
            if isinstance(step, int)
            else schema.get("properties", {}).get(step, {})
        )
    return schema


def _is_span(value: str, source: str) -> bool:
    """Whether `_spans` would offer it: it is in the text, and cuts no word or number."""
    at = source.find(value)
    while at >= 0 and value == value.strip():
        end = at + len(value)
        edges = source[max(0, at - 1) : at + 1] if at else "", source[end - 1 : end + 1]
        if not any(len(edge) == 2 and _PIECE.fullmatch(edge) for edge in edges):
            return True
        at = source.find(value, at + 1)
    return False


def _spans(source: str, longest: int, room: int) -> list[str]:
    """Every run of up to `longest` words, numbers and signs. Empty if they do not fit the room."""
    pieces, spans = [*_PIECE.finditer(source)], dict[str, None]()
    for at, first in enumerate(pieces):
        for last in pieces[at : at + longest]:
            spans[span := source[first.start() : last.end()]] = None
            room -= len(span)
        if room < 0:
            return []
    return list(spans)
