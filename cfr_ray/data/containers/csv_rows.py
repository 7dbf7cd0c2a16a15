"""Rows of CSV and TSV files."""

import csv
from collections.abc import Iterable, Iterator
from typing import TextIO

from cfr_ray.data.containers.base import MAX_ROW_CHARACTERS, Notice, Numbered
from cfr_ray.data.containers.table_rows import Cells, find_header, table_rows
from cfr_ray.data.fields.columns import Columns
from cfr_ray.errors import DataError


def csv_rows(text: TextIO, columns: Columns) -> Iterator[Numbered]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    headers = {each: find_header(_cells(_lines(text), each), columns) for each in ",\t;|"}
    separator = max(headers, key=lambda each: (headers[each].roles, len(headers[each].names)))
    header, quotes = headers[separator], True
    if separator == "\t":
        stray, has_line_breaks = _stray_quote(text, len(header.names))
        if stray and has_line_breaks:
            yield 0, Notice(f"row {stray} may have a stray quote, which joins it to the next rows")
        elif stray:
            yield 0, Notice(f"row {stray} has a stray quote, so all quotes are read as plain text")
            quotes = False
    yield from table_rows(_cells(_lines(text), separator, quotes=quotes), header, columns)


def _lines(text: TextIO) -> Iterator[str]:
    text.seek(0)
    return (line.removeprefix("\ufeff") for line in iter(text.readline, ""))


def _cells(lines: Iterable[str], separator: str, *, quotes: bool = True) -> Iterator[Cells]:
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
    )
    while True:
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield DataError(f"broken quotes or oversized cell: {error}")


def _stray_quote(text: TextIO, width: int) -> tuple[int | None, bool]:
    """Find the first row of a TSV file whose quote breaks, or joins, lines that are whole rows.

    Also say whether any other quoted cell holds a line break, as only a writer that quotes does.
    """
    are_whole: list[bool] = []  # For each line of the row that is being read.

    def watched_lines() -> Iterator[str]:
        for line in _lines(text):
            if line.strip():
                are_whole.append(line.count("\t") == width - 1 and line[0] != "\t")
            yield line

    stray, has_line_breaks = None, False
    for number, row in enumerate(_cells(watched_lines(), "\t"), 1):
        is_broken = isinstance(row, DataError)
        if is_broken or len(are_whole) > 1:
            if all(are_whole):
                stray = stray or number
            elif not is_broken:
                has_line_breaks = True
        are_whole.clear()
    return stray, has_line_breaks
