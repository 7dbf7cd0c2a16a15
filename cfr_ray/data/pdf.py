"""PDF pages as images, through pypdfium2."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from PIL import Image

from cfr_ray.data.image_decoding import SHRUNK_PIXELS
from cfr_ray.errors import DataError

_DPI, _POINTS_AN_INCH, _LONGEST_SIDE = 200, 72, 16_384
_LOCK = threading.Lock()
"""PDFium takes one thread at a time."""


def is_pdf(data: bytes) -> bool:
    return data[:1024].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"%PDF-")


def page_count(data: bytes, name: str) -> int:
    with _opened(data, name) as document:
        return len(document)


def render(data: bytes, name: str, number: int) -> Image.Image:
    """At 200 dots an inch or, for a large page, as many as `SHRUNK_PIXELS` allow."""
    with _opened(data, name) as document:
        document.init_forms()  # Without this, what was typed into a form is not drawn.
        page = document[number]
        width, height = page.get_size()
        fitting = math.sqrt(SHRUNK_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height)
        with closing(page.render(min(_DPI / _POINTS_AN_INCH, *fitting))) as bitmap:
            image: Image.Image = bitmap.to_pil().convert(
                "RGB"
            )  # A copy, which outlives the bitmap.
            return image


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Any]:
    import pypdfium2

    try:
        with _LOCK, closing(pypdfium2.PdfDocument(data)) as document:
            yield document
    except pypdfium2.PdfiumError as error:
        raise DataError(f"broken image: {name} cannot be read as a PDF ({error})") from None
