"""An image as a data URI, for another server."""

import base64
import io
from contextlib import suppress

from PIL import ExifTags, Image

from cfr_ray.data.images import Picture


def data_uri(picture: Picture, image: Image.Image) -> str:
    """Return `image`, the decoded picture: as its own file if it is unchanged, or else as a PNG."""
    data, kind = None, "PNG"
    with suppress(OSError):
        own = Image.open(io.BytesIO(picture.data or b""), formats=("JPEG", "PNG"))
        is_plain = own.mode == "RGB" and not own.has_transparency_data
        if (
            is_plain
            and own.size == image.size
            and own.getexif().get(ExifTags.Base.Orientation, 1) == 1
        ):
            data, kind = picture.data, str(own.format).replace("MPO", "JPEG")
    if data is None:
        image.save(file := io.BytesIO(), "PNG", compress_level=1)
        data = file.getvalue()
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"
