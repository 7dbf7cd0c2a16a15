"""From a `[NAME=]DATA` argument to the files that hold a domain's training and test rows."""

import os
import re
from dataclasses import dataclass

from cfr_ray.data.images import SUFFIXES as IMAGE_SUFFIXES
from cfr_ray.data.location import Location
from cfr_ray.errors import DataError, InputError

DATA_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet")
RESERVED_NAMES = ("auto", "base")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,99}")
_TEST_SPLITS = ("test", "val", "validation", "valid")
_SHARD = r"([-_.]\d[\w-]*)?"


@dataclass(frozen=True)
class Source:
    """A data file, or a folder with a subfolder of images per class."""

    location: Location
    is_tree: bool = False
    split: str | None = None
    """Keep only the rows whose image is under this folder, or for "" under no test folder."""

    @property
    def label(self) -> str:
        """Its name in messages."""
        return f"{self.location.parent.name}/{self.location.name}"

    def holds(self, image: str) -> bool:
        top = image.replace("\\", "/").removeprefix("./").partition("/")[0].lower()
        return self.split is None or self.split == (top if top in _TEST_SPLITS else "")


@dataclass(frozen=True)
class DomainFiles:
    location: Location
    train: tuple[Source, ...]
    test: tuple[Source, ...]


def check_name(name: str, kind: str) -> str:
    if not _NAME.fullmatch(name) or (kind == "domain" and name.lower() in RESERVED_NAMES):
        hint = ", and not auto or base. Name it with NAME=DATA" if kind == "domain" else ""
        raise InputError(
            f"{name!r} cannot name the {kind}: a name is a letter followed by up to 99 letters, "
            f"digits, _ or -{hint}."
        )
    return name


def split_argument(argument: str | os.PathLike[str]) -> tuple[str, Location]:
    """Return the name, given or implied and not yet checked, and the place of the data."""
    text = os.fspath(argument)
    name, equals, data = text.partition("=")
    if equals and not re.search(r"[/\\]", name) and not os.path.exists(text):
        if not data:
            raise InputError(f"{text}: no data after the name.")
        return name, Location.of(data)
    location = Location.of(text)
    if location.suffix not in DATA_SUFFIXES:
        return location.name, location
    anonymous = re.fullmatch(f"(train|metadata){_SHARD}", location.stem, re.IGNORECASE)
    return location.parent.name if anonymous else location.stem, location


def find_files(location: Location) -> DomainFiles:
    try:
        return _find_files(location)
    except OSError as error:
        raise DataError(f"{location}: cannot be read ({error}).") from None


def _find_files(location: Location) -> DomainFiles:
    if location.is_file():
        if location.suffix not in DATA_SUFFIXES:
            raise DataError(f"{location}: not a data file. Use {', '.join(DATA_SUFFIXES)}.")
        return DomainFiles(location, (Source(location),), ())
    if not location.is_folder():
        raise DataError(f"{location}: no such file or folder.")
    files, folders = location.entries()
    if (metadata := _named(files, "metadata")) and not _named(files, "train"):
        present = {folder.name.lower() for folder in folders}
        tests = [Source(metadata[0], split=split) for split in _TEST_SPLITS if split in present]
        return DomainFiles(location, (Source(metadata[0], split=""),), tuple(tests[:1]))
    for folder in (location, *(f for f in folders if f.name.lower() == "data")):
        if train := _split(folder, "train"):
            test = next(filter(None, (_split(folder, split) for split in _TEST_SPLITS)), ())
            return DomainFiles(location, train, test)
    if any(_split(location, split) for split in _TEST_SPLITS):
        raise DataError(f"{location}: has test rows, but no train.* file or train folder.")
    return DomainFiles(location, _contents(location), ())


def _split(folder: Location, split: str) -> tuple[Source, ...]:
    files, folders = folder.entries()
    if named := _named(files, split):
        return tuple(map(Source, named))
    return next((_contents(f) for f in folders if f.name.lower() == split), ())


def _named(files: list[Location], stem: str) -> list[Location]:
    named = [
        file
        for file in files
        if file.suffix in DATA_SUFFIXES and re.fullmatch(stem + _SHARD, file.stem, re.IGNORECASE)
    ]
    whole = any(file.stem.lower() == stem for file in named)
    if len(named) > 1 and (whole or len({file.suffix for file in named}) > 1):
        names = " and ".join(file.name for file in named)
        raise DataError(f"{named[0].parent}: has {names}. Keep one, or name the file to use.")
    return named


def _contents(folder: Location) -> tuple[Source, ...]:
    """The rows of a folder that is one split."""
    files, folders = folder.entries()
    if metadata := _named(files, "metadata"):
        return tuple(map(Source, metadata))
    data = [file for file in files if file.suffix in DATA_SUFFIXES]
    if len(folders) > 1 and data:
        raise DataError(
            f"{folder}: has both folders and {data[0].name}. Name the data file to use, or move "
            "it away if the folders are classes."
        )
    if len({(re.sub(r"\d+", "", file.stem), file.suffix) for file in data}) > 1:
        names = ", ".join(file.name for file in data[:5])
        raise DataError(f"{folder}: has several data files ({names}). Name the one to use.")
    if data:
        return tuple(map(Source, data))
    if folders or any(file.suffix in IMAGE_SUFFIXES for file in files):
        return (Source(folder, is_tree=True),)
    raise DataError(f"{folder}: has no train.* file, metadata.* file or class folders.")
