"""Images that a question links to in Markdown or HTML."""

import re
from collections.abc import Sequence

from cfr_ray.data.fields.pictures import picture_of
from cfr_ray.data.fields.row import Row
from cfr_ray.data.image_files import ImageFiles
from cfr_ray.data.images import Picture
from cfr_ray.data.layouts.base import Message
from cfr_ray.data.sample import Part

_LINK = re.compile(
    r"""!\[[^\[\]\n]*+\]\(([^()\n]++)\)|<img\s[^<>]{0,200}?src=["']([^"'<>]++)["'][^<>]*+>"""
)


def linked_images(row: Row, messages: Sequence[Message], files: ImageFiles) -> list[Picture]:
    """Put those that exist in their links' places. The others may be code, and stay as text."""
    images = []
    for message in messages:
        if message.role != "user" or not any(p and _LINK.search(p) for p in message.parts):
            continue
        parts: list[Part] = []
        for part in message.parts:
            done = 0
            for link in _LINK.finditer(part or ""):
                path = link[1] or link[2]
                if path.startswith("data:image/") or (len(path) < 256 and files.locate(path)):
                    parts += [link.string[done : link.start()], None]
                    images.append(picture_of(path))
                    done = link.end()
                else:
                    row.warn("link", f"the image {path[:200]} is not found, so its link stays text")
            parts.append(part and part[done:])
        message.parts = parts
    if images:
        row.usage.used.setdefault("image", {}).update(row.usage.used.get("question", {}))
    return images
