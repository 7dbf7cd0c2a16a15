"""The one image loader, for learning, asking and serving."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from PIL import Image, ImageSequence

from cfr_ray.data import dicom, pdf
from cfr_ray.data.image_decoding import upright_rgb
from cfr_ray.errors import DataError

MAX_PIXELS = 64_000_000
MAX_ASPECT = 200
"""The long side over the short one. A screenshot of 50 phone screens has about 100."""
MAX_IMAGE_BYTES = 128 * 2**20
MAX_PAGES = 32
_SUBFILE, _NO_PAGE = 254, 0b101
"""A TIFF tag, and its bits for a thumbnail and for a mask."""
# Pillow hands some other formats, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_SUFFIXES = "jpg jpeg jfif png webp tif tiff bmp gif avif ppm pgm pbm jp2 dcm dicom pdf"
SUFFIXES = frozenset(f".{suffix}" for suffix in _SUFFIXES.split())


@dataclass(frozen=True, slots=True)
class Picture:
    name: str
    """The path as the user wrote it, or a description, for messages."""
    data: bytes | None = None
    """The encoded file, once it has been read."""
    uri: str | None = None
    """Where the file was found, unless the row holds it."""
    span: tuple[int, int] | None = None
    """The size and offset of the image, where `uri` is a cache file that holds several."""
    page: int | None = None
    """From 0, where the file is a document of several pages."""
    size: tuple[int, int] | None = field(default=None, compare=False)
    """The width and height that `load` gives, once it has been checked."""
    decoded: Image.Image | None = field(default=None, compare=False, repr=False)
    """What `load` returns, where another process has done the decoding."""

    @classmethod
    def from_data_uri(cls, uri: str, name: str) -> "Picture":
        header, _, payload = uri.partition(",")
        if not header.lower().endswith(";base64"):
            raise DataError(f"broken image: {name} is not a base64 data: URI")
        try:
            return cls(name, base64.b64decode(payload))
        except ValueError as error:
            raise DataError(f"broken image: {name} is not valid base64 ({error})") from None

    @property
    def digest(self) -> bytes:
        whole = hashlib.sha256(self.data or b"")
        whole.update(b"" if self.page is None else b"page %d" % self.page)
        return whole.digest()

    def pages(self) -> list["Picture"]:
        """One for each page of a PDF or TIFF file that has been read. Any other is its own."""
        data, numbers = self.data or b"", [0]
        if self.page is None and pdf.is_pdf(data):
            numbers = list(range(min(pdf.page_count(data, self.name), MAX_PAGES + 1)))
        elif self.page is None and data.startswith((b"II", b"MM")) and not dicom.is_dicom(data):
            with self._decoding():
                frames = ImageSequence.Iterator(Image.open(io.BytesIO(data), formats=FORMATS))
                kinds = [
                    getattr(each, "tag_v2", {}).get(_SUBFILE, 0)
                    for each in islice(frames, 3 * MAX_PAGES)
                ]
                numbers = [at for at, kind in enumerate(kinds) if not (at and kind & _NO_PAGE)]
        if len(numbers) > MAX_PAGES:
            raise DataError(
                f"too many pages: {self.name} has over {MAX_PAGES}. Cut it into several"
            )
        return [replace(self, page=at, size=None) for at in numbers] if len(numbers) > 1 else [self]

    @property
    def has_more_frames(self) -> bool:
        """For a checked GIF or WebP file. `load` gives only the first."""
        if not (self.data or b"").startswith((b"GIF", b"RIFF")):
            return False
        with suppress(Exception):
            image = Image.open(io.BytesIO(self.data or b""), formats=FORMATS)
            return bool(getattr(image, "is_animated", False))
        return False

    def load(self) -> Image.Image:
        """Decode to upright 8-bit RGB, shrunk if large. The shape is checked before decoding."""
        if self.decoded is not None:
            return self.decoded
        data = self.data or b""
        with self._decoding():
            if pdf.is_pdf(data):
                page = pdf.render(data, self.name, self.page or 0)
                _check_shape(self.name, *page.size)
                return page
            if dicom.is_dicom(data):
                return upright_rgb(dicom.decode(data, self.name, partial(_check_shape, self.name)))
            image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
            if self.page:
                image.seek(self.page)
            _check_shape(self.name, *image.size)
            return upright_rgb(image)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        """Turn whatever a decoder raises into a DataError."""
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except DataError:
            raise
        except Image.DecompressionBombError:
            raise DataError(
                f"image too large: {self.name} has over {MAX_PIXELS:,} pixels. Scale it down"
            ) from None
        except Image.UnidentifiedImageError:
            raise DataError(
                f"broken image: {self.name} is not a readable {', '.join(FORMATS)} or PDF file"
            ) from None
        except Exception as error:  # Pillow's decoders raise many types for a damaged file.
            raise DataError(f"broken image: {self.name} cannot be decoded ({error})") from None


def _check_shape(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise DataError(
            f"image too thin: {name} is {width:,} by {height:,} pixels, and one side may be at "
            f"most {MAX_ASPECT} times the other. Crop it, or cut it into several"
        )
