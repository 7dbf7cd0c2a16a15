"""A domain's name, and the files that hold its rows."""

import os
import re
from dataclasses import dataclass

from cfr_ray.data.containers.compression import unpacked_name
from cfr_ray.data.containers.formats import is_data
from cfr_ray.data.location import Location
from cfr_ray.data.splits import HELD_OUT, SHARD, kind_of
from cfr_ray.errors import InputError

RESERVED_NAMES = ("auto", "base")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,99}")


@dataclass(frozen=True)
class Source:
    """A data file, or a folder of images with class folders or label files."""

    location: Location
    is_tree: bool = False
    split: str | None = None
    """Keep only the rows whose image is under this folder, or for "" under no test folder."""
    marked: str | None = None
    """Keep only the rows of this split. A row that names none is for training."""
    passed_as: str | None = None
    """For a temporary copy of rows that a Python caller passed: their name in messages."""

    @property
    def label(self) -> str:
        """Its name in messages."""
        return self.passed_as or f"{self.location.parent.name}/{self.location.name}"

    def holds(self, image: str) -> bool:
        if self.split is None:
            return True
        top = image.replace("\\", "/").removeprefix("./").partition("/")[0].lower()
        return self.split == (top if kind_of(top) in HELD_OUT else "")


Sources = tuple[Source, ...]


@dataclass(frozen=True)
class DomainFiles:
    location: Location
    train: Sources
    held_out: tuple[Sources, ...] = ()
    """The first of these that has answers is the test set."""
    unread: tuple[str, ...] = ()
    """The names of other data beside these."""

    @property
    def test(self) -> Sources:
        return self.held_out[0] if self.held_out else ()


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
    if not is_data(location):
        return location.name.partition("@")[
            0
        ] if location.scheme == "hf" else location.name, location
    stem = unpacked_name(location).stem
    anonymous = re.fullmatch(f"(train|metadata){SHARD}", stem, re.IGNORECASE)
    return location.parent.name if anonymous else stem, location
