"""A source's rows as samples, with their images still unread."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from cfr_ray.data.columns import Columns
from cfr_ray.data.images import SUFFIXES as IMAGE_SUFFIXES
from cfr_ray.data.json_rows import Numbered, json_rows
from cfr_ray.data.layouts import no_answer, to_sample
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample
from cfr_ray.data.sources import Source
from cfr_ray.data.table_rows import csv_rows, parquet_rows, xlsx_rows
from cfr_ray.errors import DataError
from cfr_ray.settings import DataSettings


@dataclass(frozen=True, slots=True)
class Problem:
    place: str
    message: str
    """Its kind, a colon, and the particulars."""
    whole_file: bool = False
    """The rest of the file is unread, so skipping bad rows cannot get past it."""

    @property
    def kind(self) -> str:
        return self.message.partition(":")[0]


@dataclass(frozen=True, slots=True)
class Ignored:
    """A file in a class folder that is no image."""

    name: str


def read_samples(
    source: Source, settings: DataSettings, *, answers: bool
) -> Iterator[Sample | Problem | Ignored]:
    """Go on past a bad row. `answers` makes a row without one a problem."""
    where = source.location
    label = f"{where.parent.name}/{where.name}"
    columns = Columns({} if source.is_tree else {str(k): v for k, v in settings.columns.items()})
    keys: set[str] = set()
    try:
        rows = _tree(where) if source.is_tree else _file(where, settings, columns)
        for number, fields in rows:
            place = f"{label} row {number}"
            if isinstance(fields, Ignored):
                yield fields
                continue
            try:
                if isinstance(fields, DataError):
                    raise fields
                keys.update(fields if settings.columns else ())
                sample = to_sample(fields, columns, settings.question, number, place)
                if not source.holds(sample.images[0].name if sample.images else ""):
                    continue
                if answers and not sample.answers:
                    if source.is_tree:
                        raise DataError(f"no answer: {sample.id} is in no class folder")
                    raise no_answer(fields, columns)
                yield sample
            except DataError as error:
                yield Problem(place, str(error))
        if answers and keys and (absent := columns.absent(keys)):
            raise DataError(f"no such column: {absent}")
    except UnicodeError as error:
        message = (
            f"not {settings.encoding.upper()} text: {error}. Save it as UTF-8, or name its "
            "encoding, as in --set data.encoding=cp1252 or utf-16"
        )
        yield Problem(label, message, whole_file=True)
    except OSError as error:
        yield Problem(label, f"unreadable file: {error}", whole_file=True)
    except DataError as error:
        yield Problem(label, str(error), whole_file=True)


def _file(location: Location, settings: DataSettings, columns: Columns) -> Iterator[Numbered]:
    with location.open() as file:
        if location.suffix == ".parquet":
            yield from parquet_rows(file, columns)
        elif location.suffix == ".xlsx":
            yield from xlsx_rows(file, columns)
        else:
            text = io.TextIOWrapper(file, settings.encoding)
            if location.suffix in (".csv", ".tsv"):
                yield from csv_rows(text, columns)
            else:
                yield from json_rows(text, lines=location.suffix != ".json")


def _tree(root: Location) -> Iterator[Numbered | tuple[int, Ignored]]:
    """A row for each image, whose answer is the name of its top folder."""
    number, pending = 0, [root]
    while pending:
        files, folders = pending.pop().entries()
        pending += reversed(folders)
        for file in files:
            path = file.path.removeprefix(f"{root.path}/")
            if file.suffix in IMAGE_SUFFIXES:
                number += 1
                label = path.partition("/")[0] if "/" in path else None
                yield number, {"id": path, "image": path, "answer": label}
            else:
                yield number, Ignored(path)
