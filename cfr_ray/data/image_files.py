"""Finding and checking the images that rows name."""

import io
import os
import posixpath
from dataclasses import replace
from functools import lru_cache

from PIL import Image, ImageOps

from cfr_ray.data.images import MAX_IMAGE_BYTES, Picture
from cfr_ray.data.location import Location
from cfr_ray.data.sources import Source
from cfr_ray.errors import DataError

ImageInput = str | os.PathLike[str] | bytes | Image.Image


def read_image(picture: Picture) -> Picture:
    """Return the picture with its bytes."""
    if picture.data is not None:
        return picture
    file = Location.of(picture.uri or picture.name)
    try:
        if picture.span:
            with file.open() as images:
                return replace(picture, data=images.read_at(*picture.span))
        if not file.is_file():
            raise DataError(f"image not found: {picture.name}")
        if file.size() > MAX_IMAGE_BYTES:
            raise DataError(f"image too large: {picture.name} is over {MAX_IMAGE_BYTES >> 20} MiB")
        return replace(picture, data=file.read())
    except OSError as error:
        raise DataError(f"unreadable image: {picture.name} ({error})") from None


def file_size(picture: Picture) -> int:
    """Of a checked picture, without reading it."""
    if picture.span:
        return picture.span[0]
    return Location.of(picture.uri).size() if picture.uri else len(picture.data or b"")


def picture_of(image: ImageInput) -> Picture:
    """Read and check an image that a caller gives directly."""
    if isinstance(image, Image.Image):
        ImageOps.exif_transpose(image).save(
            file := io.BytesIO(), "PNG" if image.mode == "P" else "TIFF"
        )
        image = file.getvalue()
    picture = Picture("the image", image) if isinstance(image, bytes) else Picture(os.fspath(image))
    picture = read_image(picture)
    return replace(picture, size=picture.load().size)


class ImageFiles:
    """The images of one source. It remembers the files that it has checked."""

    def __init__(self, source: Source, root: str | None) -> None:
        folder = source.location.parent
        if source.is_tree:
            self._roots = [source.location]
        elif root is not None:
            self._roots = [Location.of(root)]
        else:  # MLLM-CL's paths start with the domain's own folder.
            self._roots = [folder, folder / "images", folder.parent]
        self._check_file = lru_cache(2**16)(self._read_and_decode)
        self._lookalikes = lru_cache(256)(_by_stem)

    def check(self, picture: Picture) -> tuple[Picture, bytes]:
        """Decode the image, and return it with its place and size, and its digest."""
        if picture.data is None:
            return self._check_file(picture.name)
        return replace(picture, size=picture.load().size), picture.digest

    def _read_and_decode(self, name: str) -> tuple[Picture, bytes]:
        found = Picture(name, uri=str(self._find(name)))
        whole = read_image(found)
        return replace(found, size=whole.load().size), whole.digest

    def _find(self, name: str) -> Location:
        path = name.replace("\\", "/")
        absolute = "://" in path or path.startswith("/")
        places = [Location.of(path)] if absolute else [root / path for root in self._roots]
        try:
            for place in places:
                if place.is_file():
                    return place
            near = None if absolute else self._near(self._roots[0], path)
        except (OSError, ValueError) as error:
            raise DataError(f"unreadable image: {name[:200]!r} ({error!s:.200})") from None
        advice = f"Did you mean {near}?" if near else "Fix the path, or set data.images"
        looked = "" if absolute else f" (looked in {self._roots[0]})"
        raise DataError(f"image not found: {name}{looked}. {advice}")

    def _near(self, root: Location, path: str) -> str | None:
        """The same path in another letter case, or under another extension."""
        place = root
        for part in posixpath.normpath(path).split("/"):
            if not place.is_folder():
                return None
            names = self._lookalikes(place)
            match = names.get(part.lower()) or names.get(posixpath.splitext(part)[0].lower())
            if match is None:
                return None
            place = match
        return posixpath.relpath(place.path, root.path) if place.is_file() else None


def _by_stem(folder: Location) -> dict[str, Location]:
    files, folders = folder.entries()
    stems = {file.stem.lower(): file for file in files}
    return stems | {entry.name.lower(): entry for entry in files + folders}
