"""Rows as CSV or xlsx, in which text stays text."""

import codecs
import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import IO, Any

from cfr_ray.errors import InputError

Row = Mapping[str, Any]
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(\s*[-=+@]|[\t\r])")
_NOT_XML = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_LONGEST_CELL, _MOST_ROWS, _MOST_COLUMNS, _EXACT_DIGITS = 32_767, 2**20 - 1, 2**14, 15


def write_csv(file: IO[bytes], columns: Sequence[str], rows: Iterable[Row]) -> None:
    """A text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: object) -> object:
        value = _plain(value)
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    # Excel needs the byte-order mark.
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(cell, columns))
    writer.writerows([cell(row.get(column)) for column in columns] for row in rows)


def write_xlsx(file: IO[bytes], columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Raises InputError for what a workbook cannot hold."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    def cell(value: object) -> object:
        value = _plain(value)
        if (
            isinstance(value, int | Decimal)
            and len(Decimal(value).as_tuple().digits) > _EXACT_DIGITS
        ):
            value = str(value)
        if not isinstance(value, str):
            return value
        if len(value.encode("utf-16-le", "surrogatepass")) > 2 * _LONGEST_CELL:
            raise _too_large(f"{_LONGEST_CELL:,} characters in a cell")
        # This is the format's own spelling for characters that XML lacks.
        made = WriteOnlyCell(sheet, _NOT_XML.sub(lambda m: f"_x{ord(m[0]):04X}_", value))
        made.data_type, made.number_format, made.quotePrefix = "s", "@", True
        return made

    if len(columns) > _MOST_COLUMNS:
        raise _too_large(f"{_MOST_COLUMNS:,} columns")
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "A2"
    sheet.append([*map(cell, columns)])
    for number, row in enumerate(rows, 1):
        if number > _MOST_ROWS:
            raise _too_large(f"{_MOST_ROWS:,} rows")
        sheet.append([cell(row.get(column)) for column in columns])
    book.save(file)


def _plain(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _too_large(limit: str) -> InputError:
    return InputError(f"A workbook holds at most {limit}. Write a .csv or .jsonl file.")
