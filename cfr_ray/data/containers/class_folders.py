"""A folder of images for each class."""

from collections.abc import Iterator

from cfr_ray.data.containers.base import Numbered, Unread
from cfr_ray.data.fields.missing import NO_ANSWER
from cfr_ray.data.images import SUFFIXES
from cfr_ray.data.location import Location
from cfr_ray.data.splits import kind_of
from cfr_ray.errors import DataError

COLUMNS = {"image": "file", "answer": "folder"}


def class_rows(root: Location) -> Iterator[Numbered]:
    """A row for each image, whose answer is the name of its top folder."""
    number, pending = 0, [root]
    while pending:
        files, folders = pending.pop().entries()
        pending += reversed(folders)
        for file in files:
            path = file.path.removeprefix(f"{root.path}/")
            if file.suffix not in SUFFIXES:
                yield number, Unread("files that are not images", path)
                continue
            number, parents = number + 1, path.split("/")[:-1]
            if not parents:
                yield number, DataError(f"{NO_ANSWER}: {path} is in no class folder")
                continue
            fields = {"id": path, "file": path, "folder": parents[0]}
            splits = [*filter(kind_of, parents[1:])]
            yield number, fields | ({"split": splits[-1]} if splits else {})
