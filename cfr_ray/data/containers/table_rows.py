"""Rows of CSV, TSV and xlsx files."""

import csv
import datetime
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import IO, Any, TextIO

from cfr_ray.data.containers.base import MAX_ROW_CHARACTERS, Numbered, Unread
from cfr_ray.data.fields.columns import Columns, plain
from cfr_ray.errors import DataError

MAX_WORKBOOK_BYTES = 2**31
_HEADER_WITHIN = 30
Cells = Sequence[str] | DataError


def csv_rows(text: TextIO, columns: Columns) -> Iterator[Numbered]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def cells(separator: str) -> Iterator[Cells]:
        text.seek(0)
        lines = (line.removeprefix("\ufeff") for line in iter(text.readline, ""))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        while True:
            try:
                yield next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                yield DataError(f"broken quotes or oversized cell: {error}")

    separator = max(",\t;|", key=lambda each: _header(cells(each), columns)[:2])
    return _under_header(cells(separator), _header(cells(separator), columns), columns)


def xlsx_rows(file: IO[bytes], columns: Columns) -> Iterator[Numbered]:
    import openpyxl

    try:
        parts = zipfile.ZipFile(file).infolist()
        if sum(part.file_size for part in parts) > MAX_WORKBOOK_BYTES:
            raise DataError("workbook too large: over 2 GiB unpacked. Save it as CSV")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise DataError(f"not an xlsx workbook: {error}") from None

    def cells(sheet: Any) -> Iterator[Cells]:
        sheet.reset_dimensions()  # Some programs write a wrong size, which would hide rows.
        for row in sheet.iter_rows():
            errors = [cell.value for cell in row if cell.data_type == "e"]
            yield DataError(f"formula error: {errors[0]}") if errors else [*map(_shown, row)]

    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    headers = {sheet: _header(cells(sheet), columns) for sheet in sheets}
    most = max(header[0] for header in headers.values())
    best = [sheet for sheet in sheets if headers[sheet][0] == most]
    if most and len(best) > 1:
        names = " and ".join(repr(sheet.title) for sheet in best)
        raise DataError(f"several sheets hold rows: {names}. Save each as its own file")
    for sheet in book.worksheets:
        if sheet is not best[0] and headers.get(sheet, (1,))[0]:
            yield 0, Unread("other sheets", repr(sheet.title))
    for part in parts:
        if part.filename.startswith("xl/media/"):
            yield 0, Unread("pictures inside the workbook (give their paths)", part.filename)
    yield from _under_header(cells(best[0]), headers[best[0]], columns)


def _header(rows: Iterable[Cells], columns: Columns) -> tuple[int, int, int, Sequence[str]]:
    """Find the first row that names the most roles: their count, its width, number and cells.

    If none names any, it is the first of those with the most cells filled.
    """
    best: tuple[int, int, int, Sequence[str]] = (0, 0, 0, ())
    filled = ((n, row) for n, row in enumerate(rows, 1) if isinstance(row, DataError) or any(row))
    for number, row in islice(filled, _HEADER_WITHIN):
        if not isinstance(row, DataError):
            roles = columns.count_roles(row)
            fuller = not best[0] and sum(map(bool, row)) > sum(map(bool, best[3]))
            if roles > best[0] or fuller:
                best = (roles, len(row), number, row)
    return best


def _under_header(
    rows: Iterable[Cells], header: tuple[int, int, int, Sequence[str]], columns: Columns
) -> Iterator[Numbered]:
    _, _, header_number, names = header
    if not names:
        return
    width = max((index for index, name in enumerate(names, 1) if name.strip()), default=0)
    keys, repeated = _keys(names[:width], columns), [*map(plain, names)]
    for number, row in islice(enumerate(rows, 1), header_number, None):
        if isinstance(row, DataError):
            yield number, row
        elif any(cell.strip() for cell in row[width:]):
            cause = f"more cells than the header: {len(row)} against {width}"
            yield number, DataError(f"{cause}. Quote a cell that holds the separator")
        elif any(cell.strip() for cell in row) and (
            plain(row[0][:200]) != repeated[0] or [*map(plain, row)] != repeated
        ):
            yield number, dict.fromkeys(keys, "") | dict(zip(keys, row, strict=False))


def _keys(names: Sequence[str], columns: Columns) -> list[str]:
    """A column with no name, or with an earlier one's, is known by its position."""
    keys: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        if name in keys and (roles := columns.candidates((name,))):
            raise DataError(f"two candidates for the {min(roles)}: {name!r} is given twice")
        keys[f"column {position}" if name in keys or not name.strip() else name] = None
    return list(keys)


def _shown(cell: Any) -> str:
    """A cell's text as it was typed. A spreadsheet keeps 007 as 7 with the format 000."""
    value = cell.value
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.datetime):
        return str(value.date() if value.time() == datetime.time() else value)
    if not isinstance(value, int | float):
        return str(value)
    if not (form := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format)):
        return f"{value:.15g}"
    grouped, digits, decimals, percent = (group or "" for group in form.groups())
    width = len(digits) + (len(decimals) + 1 if decimals else 0)
    number = value * 100 if percent else value
    return f"{number:0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
