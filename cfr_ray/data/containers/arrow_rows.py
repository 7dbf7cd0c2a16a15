"""Rows of Parquet and Arrow files, such as Hugging Face's `datasets` writes."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa

from cfr_ray.data.containers.base import Numbered
from cfr_ray.data.containers.label_names import named, names_in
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
    classes = {name: names for name in schema.names if (names := names_in(features.get(name)))}
    read = [name for name in schema.names if plain(name) not in columns.ignored]
    unread = dict.fromkeys(schema.names)
    pieces = (b.slice(at, _BATCH) for b in batches for at in range(0, len(b), _BATCH))
    for number, row in enumerate((row for p in pieces for row in p.select(read).to_pylist()), 1):
        try:
            labels = {k: named(row[k], classes[k], columns) for k in classes.keys() & row.keys()}
        except DataError as error:
            yield number, error
        else:
            yield number, unread | row | labels
