"""From the path that a row gives to the image's file."""

import os
import posixpath
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import islice
from urllib.parse import unquote

from cfr_ray.data.advice import setting
from cfr_ray.data.images import SUFFIXES
from cfr_ray.data.location import Location
from cfr_ray.data.sources import Source
from cfr_ray.errors import DataError

_WEB = re.compile("https?://", re.IGNORECASE)
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|.*://")
_LABEL_STUDIO = re.compile(r"(?:https?://[^/]+)?/data/(?:(upload/.+)|local-files/\?d=(.+))")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
"""Label Studio puts this before the name of each file that is uploaded."""
_MOST_SEARCHED = 200_000


class ImagePaths:
    def __init__(self, source: Source, root: str | None) -> None:
        self._folder = folder = Location.of(".") if source.passed_as else source.location.parent
        self._is_given = root is not None and not source.is_tree
        if source.is_tree:
            self._roots = [source.location]
        elif root is not None:
            self._roots = [folder.linked(root)]
        else:  # MLLM-CL's paths start with the domain's own folder.
            self._roots = [folder, folder / "images", folder.parent]
        self.locate = lru_cache(2**16)(self._locate)
        self._names = lru_cache(256)(_names)

    def _locate(self, name: str) -> Location | None:
        path = name.replace("\\", "/")
        try:
            found = next((place for place in self._places(path) if place.is_file()), None)
            return found or self._by_id(path)
        except (OSError, ValueError) as error:
            raise DataError(f"unreadable image: {name[:200]!r} ({error!s:.200})") from None

    def _places(self, path: str) -> Iterator[Location]:
        if not _ABSOLUTE.match(path):
            yield from (root / path for root in self._roots)
            return
        if not _WEB.match(path):
            yield self._folder.linked(path)
        # A path from another machine: its end is looked for under the root, the longest first.
        served = _LABEL_STUDIO.fullmatch(path)
        if served or self._is_given:
            parts = (unquote(served[1] or served[2]) if served else path).split("/")[-16:]
            ends = ("/".join(parts[at:]) for at, part in enumerate(parts) if part)
            yield from (root / end for end in ends for root in self._roots)
            if (original := _UPLOAD_PREFIX.sub("", parts[-1])) != parts[-1]:
                yield from (root / original for root in self._roots)

    def _by_id(self, path: str) -> Location | None:
        """A name with no suffix, or a number, stands for the one image that is named after it."""
        if _ABSOLUTE.match(path) or posixpath.splitext(path)[1].lower() in SUFFIXES:
            return None
        for place in (root / path for root in self._roots):
            if place.parent.is_folder():
                found = self._names(place.parent)[1].get(place.name, [])
                if len(found) == 1:
                    return found[0]
        return None

    def not_found(self, name: str) -> str:
        path = name.replace("\\", "/")
        if self._is_outside_the_upload(path):
            return (
                f"image outside the upload: {name[:200]}. Give it as a data URL, or upload a zip "
                "that has the rows and their images"
            )
        if root := self.root_for(path):
            advice = f"Pass {setting('images', root)} to use the file there"
        elif _WEB.match(path):
            return f"web address: {name[:200]} is not fetched. Download it first"
        elif not _ABSOLUTE.match(path) and (near := self._near(path)):
            advice = f"Did you mean {near}?"
        else:
            advice = "Fix the path, or set data.images to the images' folder"
        has_root = self._is_given or not _ABSOLUTE.match(path)
        looked = f" (looked in {self._roots[0]})" if has_root else ""
        return f"image not found: {name[:200]}{looked}. {advice}"

    def _is_outside_the_upload(self, path: str) -> bool:
        if not self._folder.upload:
            return False
        if _ABSOLUTE.match(path):
            return self.root_for(path) is None
        return (self._roots[0] / path).is_out_of_reach

    def root_for(self, path: str) -> str | None:
        """A folder near the data that, as `data.images`, would find this image."""
        name = unquote(re.split("[/=]", path)[-1])
        if name not in self._nearby and _ABSOLUTE.match(path):
            name = _UPLOAD_PREFIX.sub("", name)
        for file in self._nearby.get(name, ()):
            if _ABSOLUTE.match(path) or "/" not in path:
                return posixpath.dirname(file)
            if file.endswith(f"/{path}"):
                return file.removesuffix(f"/{path}")
        return None

    @cached_property
    def _nearby(self) -> dict[str, list[str]]:
        """The images under the data's folder, by each name that stands for them."""
        walk = () if self._folder.scheme else os.walk(self._folder.path)
        entries = (f"{folder}/{name}" for folder, _, names in walk for name in ["", *names])
        found: dict[str, list[str]] = {}
        for file in map(Location, islice(entries, _MOST_SEARCHED)):
            for name in {file.name, *_ids(file)} if file.suffix in SUFFIXES else ():
                found.setdefault(name, []).append(file.path)
        return found

    def _near(self, path: str) -> str | None:
        """The same path in another letter case, or under another extension."""
        place = root = self._roots[0]
        for part in posixpath.normpath(path).split("/"):
            if not place.is_folder():
                return None
            names = self._names(place)[0]
            match = names.get(part.lower()) or names.get(posixpath.splitext(part)[0].lower())
            if match is None:
                return None
            place = match
        return posixpath.relpath(place.path, root.path) if place.is_file() else None


def _ids(file: Location) -> set[str]:
    """COCO's image 9 is `COCO_train2014_000000000009.jpg`."""
    padded = re.search(r"(?:^|_)0+(\d+)$", file.stem)
    return {file.stem, padded[1]} if padded else {file.stem}


def _names(folder: Location) -> tuple[dict[str, Location], dict[str, list[Location]]]:
    """Its entries by their names and stems in lower case, and its images by their ids."""
    files, folders = folder.entries()
    ids: dict[str, list[Location]] = {}
    for file in files:
        for name in _ids(file) if file.suffix in SUFFIXES else ():
            ids.setdefault(name, []).append(file)
    stems = {file.stem.lower(): file for file in files}
    return stems | {entry.name.lower(): entry for entry in files + folders}, ids
