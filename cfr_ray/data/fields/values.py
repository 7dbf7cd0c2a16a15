"""A field's value as text or as a list."""

import ast
import json
import math
import re
from typing import Any

from cfr_ray.data.sample import check_text
from cfr_ray.errors import DataError

REPEATED = "\0repeated"
"""The key under which a JSON object names a key that it gave twice."""
_MAX_PYTHON_CHARACTERS = 2**20
_QUOTED = re.compile("|".join(rf"{q}(?:[^{q}\\\n]|\\.)*+{q}" for q in "'\""))
_QUOTED_LIST = re.compile(rf"\[(?:\s*+(?:{_QUOTED.pattern})\s*+,?)*+\s*\]")


class Number(str):
    """A JSON number that keeps its spelling, so that 1.50 stays 1.50."""


class FormulaError(str):
    """A spreadsheet's cell such as #N/A. It spoils its row only if its column is read."""


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        fields[REPEATED] = next(
            key for key, first in zip(keys, [*fields, None], strict=False) if key != first
        )
    return fields


# NaN is how pandas writes "missing".
DECODER = json.JSONDecoder(
    parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_unique, strict=False
)


def refuse_repeated(fields: dict[str, Any]) -> None:
    if REPEATED in fields:
        raise DataError(f"repeated key: {fields[REPEATED]!r} is given twice")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Number) and not isinstance(value, bool)


def truth(value: Any) -> bool | None:
    """For true and false, or 1 and 0, as JSON or a table spells them."""
    text = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    return (
        True if text in ("true", "1", "1.0") else False if text in ("false", "0", "0.0") else None
    )


def text_of(value: Any, what: str) -> str:
    if isinstance(value, str):
        check_text(value)
        return value.replace("\r\n", "\n").replace("\r", "\n").strip()
    if isinstance(value, list | dict | bytes):
        raise DataError(f"not text: the {what} is a {type(value).__name__}")
    if is_empty(value):
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def any_text(value: Any, what: str) -> str:
    """Paragraphs for a list of texts, and JSON for any other structure."""
    if is_empty(value):
        return ""
    if isinstance(value, list) and all(type(item) is str for item in value):
        return "\n\n".join(filter(None, (text_of(item, what) for item in value)))
    return json_text(value, what) if isinstance(value, list | dict) else text_of(value, what)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def json_text(value: Any, what: str) -> str:
    if isinstance(value, dict):
        refuse_repeated(value)
        pairs = (f"{json_text(str(k), what)}: {json_text(v, what)}" for k, v in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(json_text(item, what) for item in value)}]"
    text = text_of(value, what)
    if value is None or isinstance(value, bool) or is_number(value):
        return text or "null"
    return json.dumps(value if isinstance(value, str) else text, ensure_ascii=False)


def parsed(value: Any) -> Any:
    """The list or object that a table's cell spells as JSON, Python or numpy. Else the value."""
    if not isinstance(value, str) or value[:1] + value[-1:] not in ("[]", "{}"):
        return value
    try:
        try:
            return DECODER.decode(value)
        except ValueError:
            if _QUOTED_LIST.fullmatch(value):  # numpy puts no commas between its items.
                return [*map(ast.literal_eval, _QUOTED.findall(value))]
            found = ast.literal_eval(value) if len(value) <= _MAX_PYTHON_CHARACTERS else value
            return found if isinstance(found, list | dict) else value
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def listed(value: Any) -> list[Any]:
    value = parsed(value)
    return value if isinstance(value, list) else [] if is_empty(value) else [value]
