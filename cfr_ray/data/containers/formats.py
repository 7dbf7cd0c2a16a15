"""The reader for each suffix."""

import io
from collections.abc import Callable, Iterator
from typing import IO

from cfr_ray.data.containers import compression
from cfr_ray.data.containers.arrow_rows import arrow_rows, parquet_rows
from cfr_ray.data.containers.base import Numbered
from cfr_ray.data.containers.csv_rows import csv_rows
from cfr_ray.data.containers.json_rows import json_rows
from cfr_ray.data.containers.xlsx_rows import xlsx_rows
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.location import Location

Reader = Callable[[IO[bytes], Columns], Iterator[Numbered]]


def _as_text(read: Callable[..., Iterator[Numbered]], **options: bool) -> Reader:
    return lambda file, columns: read(
        io.TextIOWrapper(file, columns.settings.encoding), columns, **options
    )


READERS: dict[str, Reader] = {
    ".json": _as_text(json_rows, lines=False),
    ".jsonl": _as_text(json_rows, lines=True),
    ".ndjson": _as_text(json_rows, lines=True),
    ".csv": _as_text(csv_rows),
    ".tsv": _as_text(csv_rows),
    ".xlsx": xlsx_rows,
    ".parquet": parquet_rows,
    ".arrow": arrow_rows,
    ".feather": arrow_rows,
}


def is_data(file: Location) -> bool:
    return compression.unpacked_name(file).suffix in READERS


def has_only_text(file: Location) -> bool:
    """Whether its format cannot tell a list from its spelling."""
    return compression.unpacked_name(file).suffix in (".csv", ".tsv", ".xlsx")


def pads_with_nulls(file: Location) -> bool:
    """Whether its format gives all objects in a column the same keys."""
    return compression.unpacked_name(file).suffix in (".parquet", ".arrow", ".feather")


def file_rows(file: Location, columns: Columns) -> Iterator[Numbered]:
    with compression.opened(file) as content:
        yield from READERS[compression.unpacked_name(file).suffix](content, columns)
