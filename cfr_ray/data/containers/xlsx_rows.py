"""Rows of an xlsx workbook, with each cell as its sheet shows it."""

import datetime
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any
from xml.parsers import expat

from xlfmt import format_value

from cfr_ray.data.containers.base import Numbered, Unread
from cfr_ray.data.containers.table_rows import Header, find_header, table_rows
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.fields.values import FormulaError
from cfr_ray.data.splits import TRAIN, split_name
from cfr_ray.errors import DataError

MAX_WORKBOOK_BYTES = 2**31
_REGIONAL_DATES = ("mm-dd-yy", "m/d/yy h:mm")
"""openpyxl's names for the two formats that each computer shows in its own region's way."""


def xlsx_rows(file: IO[bytes], columns: Columns) -> Iterator[Numbered]:
    import openpyxl

    try:
        parts = zipfile.ZipFile(file).infolist()
        if sum(part.file_size for part in parts) > MAX_WORKBOOK_BYTES:
            raise DataError("workbook too large: over 2 GiB unpacked. Save it as CSV")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        headers = {sheet: find_header(_cells(sheet), columns) for sheet in visible}
        chosen = _sheets_with_rows(headers)
        merges = {sheet: _merged_down(sheet, headers[sheet].number) for sheet in chosen}
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, expat.ExpatError) as error:
        raise DataError(f"not an xlsx workbook: {error}") from None

    for sheet in book.worksheets:
        if sheet not in chosen and (sheet not in headers or headers[sheet].names):
            yield 0, Unread("other sheets", repr(sheet.title))
    for part in parts:
        if part.filename.startswith("xl/media/"):
            yield 0, Unread("pictures inside the workbook (give their paths)", part.filename)
    for sheet in chosen:
        rows = table_rows(_unmerged(_cells(sheet), merges[sheet]), headers[sheet], columns)
        yield from rows if len(chosen) == 1 else _in_split(rows, sheet.title, columns)


def _sheets_with_rows(headers: dict[Any, Header]) -> list[Any]:
    """The sheets that are named for splits, or else the one whose header names the most roles."""
    most = max(header.roles for header in headers.values())
    best = [sheet for sheet, header in headers.items() if header.roles == most]
    filled = [sheet for sheet, header in headers.items() if header.names]
    splits = {sheet: name.kind for sheet in filled if (name := split_name(sheet.title))}
    if len(splits) > 1 and any(splits.get(sheet) == TRAIN for sheet in best):
        return list(splits)
    if most and len(best) > 1:
        names = " and ".join(repr(sheet.title) for sheet in best)
        raise DataError(
            f"several sheets hold rows: {names}. Name them train and test, or save each as its "
            "own file"
        )
    return best[:1]


def _in_split(rows: Iterator[Numbered], title: str, columns: Columns) -> Iterator[Numbered]:
    for number, row in rows:
        if isinstance(row, dict) and "split" not in columns.candidates(tuple(row)):
            row["split"] = title
        yield f"{number} of sheet {title}", row


def _cells(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write a wrong size, which would hide rows.
    return ([*map(_shown, row)] for row in sheet.iter_rows())


def _merged_down(sheet: Any, header: int) -> dict[int, dict[int, int]]:
    """For each row under the header where merged cells start: their last row, by column."""
    from openpyxl.utils import range_boundaries

    merges: dict[int, dict[int, int]] = defaultdict(dict)

    def note(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            column, first, _, last = range_boundaries(attributes["ref"])
            if first and header < first < last:
                merges[first][column - 1] = last

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    # openpyxl lists merged cells only where it holds the whole workbook in memory.
    with sheet._get_source() as source:
        parser.ParseFile(source)
    return merges


def _unmerged(rows: Iterator[list[str]], merges: dict[int, dict[int, int]]) -> Iterator[list[str]]:
    """Copy a merged cell's text to each row that it spans, unless that row is empty."""
    spanning: dict[int, tuple[int, str]] = {}
    for number, row in enumerate(rows, 1):
        spanning = {column: span for column, span in spanning.items() if span[0] >= number}
        for column, (_, text) in spanning.items() if any(row) else ():
            row += [""] * (column + 1 - len(row))
            row[column] = text
        for column, last in merges.get(number, {}).items():
            spanning[column] = (last, row[column] if column < len(row) else "")
        yield row


def _shown(cell: Any) -> str:
    """A cell's text as the sheet shows it. A spreadsheet keeps 007 as 7 with the format 000."""
    value = cell.value
    if cell.data_type == "e":
        return FormulaError(value)
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).lower()
    form = cell.number_format
    if form in ("General", "@", *_REGIONAL_DATES):
        if isinstance(value, datetime.datetime) and value.time() == datetime.time():
            value = value.date()
        return f"{value:.15g}" if isinstance(value, int | float) else str(value)
    form = form.replace("_)_(", "_);_(")  # openpyxl's accounting format lacks its semicolons.
    form = re.sub(r"(?i)(?<=[dmyh])\.(?=[dmy ]|$)", r"\\.", form)  # xlfmt drops a date's dots.
    if isinstance(value, datetime.timedelta):
        value = value / datetime.timedelta(days=1)
    try:
        return format_value(value, form).strip()
    except (ValueError, ArithmeticError):
        return FormulaError(f"{value} in the format {form}")
