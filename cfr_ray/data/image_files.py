"""Reading images, and checking those that rows name."""

import io
import os
from dataclasses import replace
from functools import lru_cache

from PIL import Image, ImageOps

from cfr_ray.data.image_paths import ImagePaths
from cfr_ray.data.images import MAX_IMAGE_BYTES, Picture
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample, with_images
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


def with_pages(sample: Sample) -> Sample:
    """The sample with each document among its images, which have been read, cut into its pages."""
    return with_images(sample, [picture.pages() for picture in sample.images])


class ImageFiles(ImagePaths):
    """The images of one source. It remembers the files that it has checked."""

    def __init__(self, source: Source, root: str | None) -> None:
        super().__init__(source, root)
        self.with_more_frames: set[str] = set()
        self._check_file = lru_cache(2**16)(self._read_and_decode)

    def check(self, picture: Picture) -> list[tuple[Picture, bytes]]:
        """Decode the image or each of its pages. Return each with its place, size and digest."""
        return self._check_file(picture.name) if picture.data is None else self._decode(picture)

    def _read_and_decode(self, name: str) -> list[tuple[Picture, bytes]]:
        if (place := self.locate(name)) is None:
            raise DataError(self.not_found(name))
        pages = self._decode(read_image(Picture(name, uri=str(place))))
        return [(replace(page, data=None), digest) for page, digest in pages]

    def _decode(self, picture: Picture) -> list[tuple[Picture, bytes]]:
        pages = [(replace(each, size=each.load().size), each.digest) for each in picture.pages()]
        if picture.has_more_frames:
            self.with_more_frames.add(picture.name)
        return pages
