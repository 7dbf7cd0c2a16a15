"""Reading images, and checking those that rows name."""

import io
import os
from dataclasses import replace
from functools import lru_cache

from PIL import Image, ImageOps

from cfr_ray.data.image_paths import ImagePaths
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


def encoded(image: Image.Image) -> bytes:
    """As a file that loses nothing."""
    form = "PNG" if image.mode in ("P", "L", "RGB", "RGBA") else "TIFF"
    ImageOps.exif_transpose(image).save(file := io.BytesIO(), form, compress_level=1)
    return file.getvalue()


def picture_of(image: ImageInput) -> Picture:
    """Read and check an image that a caller gives directly."""
    image = encoded(image) if isinstance(image, Image.Image) else image
    picture = Picture("the image", image) if isinstance(image, bytes) else Picture(os.fspath(image))
    picture = read_image(picture)
    return replace(picture, size=picture.load().size)


class ImageFiles(ImagePaths):
    """The images of one source. It remembers the files that it has checked."""

    def __init__(self, source: Source, root: str | None) -> None:
        super().__init__(source, root)
        self.with_more_frames: set[str] = set()
        self._check_file = lru_cache(2**16)(self._read_and_decode)

    def check(self, picture: Picture) -> tuple[Picture, bytes]:
        """Decode the image, and return it with its place and size, and its digest."""
        if picture.data is None:
            return self._check_file(picture.name)
        return replace(picture, size=self._size(picture)), picture.digest

    def _read_and_decode(self, name: str) -> tuple[Picture, bytes]:
        if (place := self.locate(name)) is None:
            raise DataError(self.not_found(name))
        found = Picture(name, uri=str(place))
        whole = read_image(found)
        return replace(found, size=self._size(whole)), whole.digest

    def _size(self, picture: Picture) -> tuple[int, int]:
        size = picture.load().size
        if picture.has_more_frames:
            self.with_more_frames.add(picture.name)
        return size
