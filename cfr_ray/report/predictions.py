"""The file that `predict` writes: JSON Lines, or a table with a column for each field."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from cfr_ray.data.location import Location
from cfr_ray.extraction.leaves import leaves, object_in, spelled
from cfr_ray.report.sheets import write_csv, write_xlsx

Line = dict[str, Any]
_TABLES = {".csv": write_csv, ".xlsx": write_xlsx}
_FIRST = ("id", "answer", "confidence")
_LAST = ("expert", "via", "release", "finish_reason", "warnings", "reference", "score")


def write_predictions(out: Location, lines: Iterable[Line]) -> None:
    """`out` is touched only once every line is there."""
    with tempfile.TemporaryFile() as spool, tempfile.TemporaryFile() as table:
        for line in lines:
            spool.write(json.dumps(line, ensure_ascii=False).encode() + b"\n")
        if write := _TABLES.get(out.suffix):
            seen = {column: None for row in _rows(spool) for column in row}
            fields = [column for column in seen if column not in (*_FIRST, *_LAST)]
            write(table, [*_FIRST, *fields, *(c for c in _LAST if c in seen)], _rows(spool))
        whole = table if write else spool
        whole.seek(0)
        with out.create() as file:
            shutil.copyfileobj(whole, file)


def _rows(spool: IO[bytes]) -> Iterator[Line]:
    spool.seek(0)
    for line in map(json.loads, spool):
        row = {key: line[key] for key in (*_FIRST, *_LAST) if key in line}
        for path, value in leaves(object_in(line["answer"] or "") or {}):
            name = spelled(path)
            column = f"answer.{name}" if name in (*_FIRST, *_LAST) else name
            row[column] = value
            if name in line.get("fields", ()):
                row[f"{column} (confidence)"] = line["fields"][name]["confidence"]
        yield row
