"""From a table's cells to its header, and the rows under that."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from cfr_ray.data.advice import quoted
from cfr_ray.data.containers.base import Numbered, Unread
from cfr_ray.data.fields.columns import Columns, plain
from cfr_ray.errors import DataError

ABOVE_HEADER = "data above the header"
_HEADER_WITHIN = 30
Cells = Sequence[str] | DataError


class Header(NamedTuple):
    roles: int = 0
    """How many roles, such as question and answer, its names stand for."""
    number: int = 0
    names: Sequence[str] = ()


def find_header(rows: Iterable[Cells], columns: Columns) -> Header:
    """Find the first row that names the most roles.

    If none names any, it is the first of those with the most cells filled.
    """
    best = Header()
    filled = ((n, row) for n, row in enumerate(rows, 1) if isinstance(row, DataError) or any(row))
    for number, row in islice(filled, _HEADER_WITHIN):
        if not isinstance(row, DataError):
            roles = columns.count_roles(row)
            if roles > best.roles or (not best.roles and _is_fuller(row, best.names)):
                best = Header(roles, number, row)
    return best


def _is_fuller(row: Sequence[str], above: Sequence[str]) -> bool:
    """A row's number does not count, since pandas gives its index no name in the header."""
    names = _filled(above)
    has_index = len(names) > 1 and row[0].isdigit()
    return len(_filled(row)) - has_index > len(names)


def table_rows(rows: Iterable[Cells], header: Header, columns: Columns) -> Iterator[Numbered]:
    if not header.names:
        return
    numbered = enumerate(rows, 1)
    yield from _above_header([*islice(numbered, header.number)][:-1], header)
    first = [*islice(numbered, _HEADER_WITHIN)]
    names = ["", *header.names] if _has_bare_index(first, header) else header.names
    width = max((index for index, name in enumerate(names, 1) if name.strip()), default=0)
    keys, repeated = _keys(names[:width], columns), [*map(plain, names)]
    for number, row in chain(first, numbered):
        if isinstance(row, DataError):
            yield number, row
        elif any(cell.strip() for cell in row[width:]):
            cause = f"more cells than the header: {len(row)} against {width}"
            yield number, DataError(f"{cause}. Quote a cell that holds the separator")
        elif any(cell.strip() for cell in row) and (
            plain(row[0][:200]) != repeated[0] or [*map(plain, row)] != repeated
        ):
            yield number, dict.fromkeys(keys, "") | dict(zip(keys, row, strict=False))


def _above_header(rows: list[tuple[int, Cells]], header: Header) -> Iterator[Numbered]:
    """A title is left out. A row as full as the header is refused, and any other is reported."""
    names = _filled(header.names)
    last_gap = max((n for n, row in rows if isinstance(row, list) and not any(row)), default=0)
    for number, row in rows:
        if isinstance(row, DataError):
            yield number, Unread("rows above the header", f"row {number} ({row})")
        elif len(cells := _filled(row)) < 2:
            continue
        elif len(cells) < len(names) or number < last_gap or cells[0].endswith(":"):
            yield number, Unread("rows above the header", f"row {number} ({quoted(cells)})")
        else:
            message = (
                f"{ABOVE_HEADER}: this row holds {quoted(cells)}, and row {header.number} "
                f"is taken for the header ({quoted(names)}). Make the first row a header "
                "that names the question and the answer, or set data.columns to its names"
            )
            yield number, DataError(message)


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _has_bare_index(rows: list[tuple[int, Cells]], header: Header) -> bool:
    """Whether each row starts with its own number, for which the header has no cell."""
    filled = [row for _, row in rows if not isinstance(row, DataError) and any(row)]
    if len(filled) < 2 or not all(len(row) == len(header.names) + 1 and row[-1] for row in filled):
        return False
    numbers = [row[0] for row in filled]
    return any(numbers == [str(start + n) for n in range(len(filled))] for start in (0, 1))


def _keys(names: Sequence[str], columns: Columns) -> list[str]:
    """A column with no name, or with an earlier one's, is known by its position."""
    keys: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        if name in keys and (roles := columns.candidates((name,))):
            raise DataError(f"two candidates for the {min(roles)}: {name!r} is given twice")
        keys[f"column {position}" if name in keys or not name.strip() else name] = None
    return list(keys)
