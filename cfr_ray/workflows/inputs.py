"""From what a caller gives as data to each domain's name and files."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.data.python_rows import are_splits, copy_rows, is_table
from cfr_ray.data.sources import DomainFiles, check_name, split_argument
from cfr_ray.errors import InputError
from cfr_ray.runtime.temporary import temporary_folder

Data = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""`[NAME=]DATA`, `{"name": rows}` or, where no name is needed, the rows alone.

Rows are a pandas frame, a Hugging Face `Dataset` or `DatasetDict`, or a list of dicts.
"""
_UNNAMED = "rows"


class Inputs(ExitStack):
    """Leaving its `with` block deletes the copies of any rows that were passed."""

    def domains(self, data: Sequence[Data]) -> dict[str, DomainFiles]:
        located: dict[str, DomainFiles] = {}
        for name, rows in (pair for each in data for pair in _named(each)):
            files = self._files(name, rows)
            if check_name(name, "domain") in located:
                raise InputError(f"Two domains are named {name}. Name each with NAME=DATA.")
            located[name] = files
        if not located:
            raise InputError("Nothing to learn: give at least one [NAME=]DATA.")
        return located

    def one(self, data: Data) -> tuple[str, DomainFiles]:
        named = [(_UNNAMED, data)] if is_table(data) or are_splits(data) else [*_named(data)]
        if len(named) != 1:
            raise InputError(f"Give one set of rows, not {len(named)}.")
        return named[0][0], self._files(*named[0])

    def unnamed_or_domains(self, data: Data) -> dict[str, DomainFiles]:
        """For rows that become no domain, so that any name will do, or none."""
        named = [(_UNNAMED, data)] if is_table(data) or are_splits(data) else _named(data)
        located: dict[str, DomainFiles] = {}
        for number, (name, rows) in enumerate(named, 1):
            located[f"{name} ({number})" if name in located else name] = self._files(name, rows)
        return located

    def _files(self, name: str, rows: Any) -> DomainFiles:
        if isinstance(rows, Location):
            return find_files(rows)
        return copy_rows(name, rows, self._folder)

    @cached_property
    def _folder(self) -> Path:
        return self.enter_context(temporary_folder())


def is_named_as(data: Data, name: str) -> bool:
    """Return whether the caller gave this name, as `NAME=DATA` or `{"name": rows}`."""
    if isinstance(data, str):
        return data.startswith(f"{name}=")
    return isinstance(data, Mapping) and not are_splits(data)


def _named(data: Any, *, paths: bool = True) -> Iterator[tuple[str, Any]]:
    if isinstance(data, str | os.PathLike):
        yield split_argument(data)
    elif isinstance(data, list | tuple):
        for each in data:  # Here, a dict of texts is more likely a row than names with paths.
            yield from _named(each, paths=False)
    elif isinstance(data, Mapping) and not are_splits(data):
        for name, rows in data.items():
            if paths and isinstance(rows, str | os.PathLike):
                yield str(name), Location.of(rows)
            elif is_table(rows) or are_splits(rows):
                yield str(name), rows
            else:
                raise _needs_name()
    else:
        raise _needs_name()


def _needs_name() -> InputError:
    return InputError(
        'Give a path, or rows with their domain\'s name, as in {"name": rows}. Rows are a pandas '
        "frame, a Hugging Face Dataset or a list of dicts."
    )
