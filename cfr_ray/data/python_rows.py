"""Rows that a Python caller passes. They are copied to a file, and read like any other."""

import base64
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from cfr_ray.data.image_files import encoded
from cfr_ray.data.location import Location
from cfr_ray.data.sources import DomainFiles, Source
from cfr_ray.data.splits import TRAIN, split_name
from cfr_ray.errors import InputError


def is_table(value: object) -> bool:
    """A pandas frame, a Hugging Face `Dataset`, or any iterable of dicts."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, Mapping) for item in value[:1])
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def are_splits(value: object) -> bool:
    """Tables by their splits' names, as in a `DatasetDict`."""
    if not isinstance(value, Mapping) or not all(map(is_table, value.values())):
        return False
    return any((name := split_name(str(key))) and not name.rest for key in value)


def copy_rows(name: str, rows: Any, folder: Path) -> DomainFiles:
    tables = dict(rows) if are_splits(rows) else {TRAIN: rows}
    named = {key: found for key in tables if (found := split_name(str(key)))}
    sources = {
        key: (_copy(tables[key], folder, name if len(tables) == 1 else f"{name}/{key}"),)
        for key in sorted(named, key=lambda key: named[key].rank)
    }
    train = tuple(source for key in sources if named[key].kind == TRAIN for source in sources[key])
    held_out = tuple(sources[key] for key in sources if named[key].kind != TRAIN)
    unread = tuple(str(key) for key in tables if key not in named)
    return DomainFiles(Location(name, "python"), train, held_out, unread)


def _copy(rows: Any, folder: Path, label: str) -> Source:
    file = folder / f"{os.urandom(8).hex()}.jsonl"
    if hasattr(rows, "features") and hasattr(rows, "num_rows"):  # Keeps labels' names and images.
        rows.to_parquet(file := file.with_suffix(".parquet"))
    else:
        with file.open("w") as out:
            for number, row in enumerate(_records(rows) if hasattr(rows, "iloc") else rows, 1):
                try:
                    out.write(json.dumps(row, default=_as_json) + "\n")
                except (TypeError, ValueError, RecursionError) as error:
                    raise InputError(f"{label} row {number}: {error}.") from None
    return Source(Location.of(file), passed_as=label)


def _records(frame: Any) -> Iterable[dict[str, Any]]:
    if not frame.columns.is_unique:
        raise InputError(f"Two columns are named {frame.columns[frame.columns.duplicated()][0]!r}.")
    frame = frame.reset_index() if any(frame.index.names) else frame.copy(deep=False)
    for column in frame.columns[frame.isna().any()]:  # A gap turns whole numbers into floats.
        frame[column] = frame[column].convert_dtypes()
    values = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return (dict(zip(map(str, frame.columns), row, strict=True)) for row in values)


def _as_json(value: Any) -> Any:
    if isinstance(value, Image.Image | bytes):
        data = value if isinstance(value, bytes) else encoded(value)
        return f"data:image/any;base64,{base64.b64encode(data).decode()}"
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        if getattr(value, "ndim", 0) == 3:
            raise TypeError("an array of pixels. Pass PIL.Image.fromarray(array) in its place")
        return value.tolist()
    if type(value).__str__ is object.__str__:
        raise TypeError(f"a {type(value).__name__} is neither text nor an image")
    return str(value)
