"""The JSON schema that `ask` and `predict` are given."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from cfr_ray.data.location import Location
from cfr_ray.errors import InputError

if TYPE_CHECKING:
    from cfr_ray.inference.constraint import Constraint

Schema = str | os.PathLike[str] | Mapping[str, Any] | type[BaseModel] | None
"""A JSON file, a schema, or a pydantic model."""
_MAX_FILE_BYTES = 2**22


def constraint_of(schema: Schema) -> Constraint | None:
    if schema is None:
        return None
    from cfr_ray.inference.constraint import Constraint

    is_file = isinstance(schema, str | os.PathLike)
    try:
        constraint = Constraint.of_schema(_unwrapped(_read(schema)))
        constraint.check()
    except InputError as error:
        raise InputError(f"{schema if is_file else 'schema'}: {error}") from None
    return constraint


def schema_of(schema: Schema) -> dict[str, Any] | None:
    """Return the schema itself, for a teacher, which may enforce more of it than we can."""
    try:
        found = None if schema is None else _unwrapped(_read(schema))
    except InputError as error:
        raise InputError(f"{schema}: {error}") from None
    if found is None or isinstance(found, dict):
        return found
    raise InputError(f'{schema}: a JSON schema is an object, such as {{"type": "string"}}.')


def _read(schema: Schema) -> object:
    if not isinstance(schema, str | os.PathLike):
        return schema.model_json_schema() if isinstance(schema, type) else dict(schema or {})
    if not (file := Location.of(schema)).is_file():
        raise InputError("no such file.")
    if file.size() > _MAX_FILE_BYTES:
        raise InputError(f"a schema file has at most {_MAX_FILE_BYTES >> 20} MiB.")
    try:
        return json.loads(file.read())
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error}).") from None


def _unwrapped(found: object) -> object:
    """People also save OpenAI's `response_format`, which as a schema would allow anything."""
    for key in ("json_schema", "schema"):
        if isinstance(found, dict) and isinstance(found.get(key), dict):
            found = found[key]
    return found
