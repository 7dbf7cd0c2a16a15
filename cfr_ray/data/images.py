"""The one image loader, for learning, asking and serving."""

import base64
import hashlib
import io
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from PIL import Image, ImageOps

from cfr_ray.data import dicom
from cfr_ray.errors import DataError

MAX_PIXELS = 64_000_000
MAX_IMAGE_BYTES = 128 * 2**20
# Pillow hands some other formats, such as EPS, to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000")
_SUFFIXES = "jpg jpeg jfif png webp tif tiff bmp gif avif ppm pgm pbm jp2 dcm dicom"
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
    size: tuple[int, int] | None = field(default=None, compare=False)
    """The width and height, once it has been checked."""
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
        return hashlib.sha256(self.data or b"").digest()

    @property
    def has_more_frames(self) -> bool:
        """For a checked TIFF, GIF or WebP file. `load` gives only the first."""
        if not (self.data or b"").startswith((b"II", b"MM", b"GIF", b"RIFF")):
            return False
        with suppress(Exception):  # A DICOM file may begin like a TIFF file.
            image = Image.open(io.BytesIO(self.data or b""), formats=FORMATS)
            return bool(getattr(image, "is_animated", False))
        return False

    def load(self) -> Image.Image:
        """Decode to upright 8-bit RGB."""
        if self.decoded is not None:
            return self.decoded
        try:
            with warnings.catch_warnings(action="ignore"):
                if self.data and dicom.is_dicom(self.data):
                    return _to_rgb(dicom.decode(self.data, self.name, MAX_PIXELS))
                image: Image.Image = Image.open(io.BytesIO(self.data or b""), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _to_rgb(ImageOps.exif_transpose(image))
        except DataError:
            raise
        except Image.DecompressionBombError:
            raise DataError(
                f"image too large: {self.name} has over {MAX_PIXELS:,} pixels. Scale it down"
            ) from None
        except Image.UnidentifiedImageError:
            raise DataError(
                f"broken image: {self.name} is not a readable {', '.join(FORMATS)} file"
            ) from None
        except Exception as error:  # Pillow's decoders raise many types for a damaged file.
            raise DataError(f"broken image: {self.name} cannot be decoded ({error})") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _stretch(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _stretch(image: Image.Image) -> Image.Image:
    """Scale deep grey values to 8 bits by their own range.

    Scanners and satellites often fill only 10 or 12 of the 16 bits, so a fixed divisor would
    leave their pictures nearly black.
    """
    values = np.asarray(image, dtype=np.float32)
    known = values[np.isfinite(values)]
    low, high = float(known.min()), float(known.max())
    if low == high:
        low, high = 0.0, 1.0 if image.mode == "F" else 65535.0
    scaled = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
    return Image.fromarray((scaled * 255).round().astype(np.uint8))
