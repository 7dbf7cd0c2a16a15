"""Rows of Parquet and Arrow files, such as Hugging Face's `datasets` writes."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from cfr_ray.data.containers.base import Numbered
from cfr_ray.data.fields.columns import Columns, plain
from cfr_ray.errors import DataError

_BATCH = 64


def parquet_rows(file: IO[bytes], columns: Columns) -> Iterator[Numbered]:
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield from _rows(table.schema_arrow, table.iter_batches(_BATCH), columns)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"not a readable Parquet file: {error}") from None


def arrow_rows(file: IO[bytes], columns: Columns) -> Iterator[Numbered]:
    try:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            batches = reader = pa.ipc.open_stream(file)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _rows(reader.schema, batches, columns)
    except (pa.ArrowException, ValueError) as error:
        raise DataError(f"not a readable Arrow file: {error}") from None


def _rows(schema: Any, batches: Iterable[Any], columns: Columns) -> Iterator[Numbered]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    classes = {name: names for name in schema.names if (names := _classes(features.get(name)))}
    read = [name for name in schema.names if plain(name) not in columns.ignored]
    unread = dict.fromkeys(schema.names)
    pieces = (b.slice(at, _BATCH) for b in batches for at in range(0, len(b), _BATCH))
    for number, row in enumerate((row for p in pieces for row in p.select(read).to_pylist()), 1):
        for name in classes.keys() & row.keys():
            row[name] = _named(row[name], classes[name])
        yield number, unread | row


def _classes(feature: Any) -> dict[int, str]:
    """A ClassLabel's names, also where it is a list's item."""
    if isinstance(feature, list) and feature:
        return _classes(feature[0])
    if not isinstance(feature, dict):
        return {}
    names = feature.get("names")
    return dict(enumerate(names)) if isinstance(names, list) else _classes(feature.get("feature"))


def _named(value: Any, classes: dict[int, str]) -> Any:
    if isinstance(value, list):
        return [_named(item, classes) for item in value]
    return classes.get(value) if isinstance(value, int) else value  # Unlabelled rows hold -1.
