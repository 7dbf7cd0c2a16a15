"""Whether a value is an image, a video or a sound, by what it is."""

import re
from typing import Any

from cfr_ray.data.fields.values import is_empty, listed, parsed, text_of
from cfr_ray.data.images import SUFFIXES, Picture
from cfr_ray.errors import DataError

_EMBEDDED = "the embedded image"
_MAX_PATH = 2048
_SUFFIX = re.compile(r"[^\s.]\.([A-Za-z0-9]{3,5})(?:(?<=nii)\.gz)?(?:\?\S*)?$")
_SEPARATOR = re.compile(r"(?<=\.[A-Za-z]{3})[;,|] ?|(?<=\.[A-Za-z]{4})[;,|] ?")
_SOURCE = ("bytes", "path", "url", "data", "source", "fileUri", "file_uri", "file_data")
_MEDIA = {
    **dict.fromkeys([".mp4", ".avi", ".mov", ".mkv", ".webm", ".mpg", ".mpeg", ".m4v"], "video"),
    **dict.fromkeys([".wav", ".mp3", ".flac", ".ogg", ".m4a", ".opus", ".aac"], "audio"),
    # These cannot be decoded, so their rows are refused, and not learned without them.
    **dict.fromkeys([".heic", ".heif", ".svg", ".nii", ".nrrd", ".mha", ".svs", ".dng"], "image"),
}
# How JPEG, PNG, GIF, WebP, TIFF, PDF and BMP files begin.
_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR|SUkq|TU0A|JVBERi0|Qk)[A-Za-z0-9+/]{32}[^.]*")
_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*|MM\0\*|%PDF-|BM|.{128}DICM", re.DOTALL
)


def kind_of_file(value: Any) -> str | None:
    """Gives "image", "video" or "audio" for such a value, a list of them, or an object with one."""
    if isinstance(value, str) and value[:2] in ("['", '["'):
        value = parsed(value)
    if isinstance(value, list):
        value = next((item for item in value if not is_empty(item)), None)
    if isinstance(value, dict):
        if "sampling_rate" in value:
            return "audio"
        content = value.get("bytes")
        kinds = {key: kind_of_file(each) for key, each in value.items()}
        if named := kinds.get("path") or kinds.get("url") or kinds.get("bytes"):
            return named
        return "image" if isinstance(content, bytes) or "image" in kinds.values() else None
    if isinstance(value, bytes):
        return "image" if _MAGIC.match(value) else "audio" if value[8:12] == b"WAVE" else None
    if not isinstance(value, str):
        return None
    if inline := re.match("data:(image|video|audio)/", value):
        return inline[1]
    if _BASE64.fullmatch(value) or value.startswith("data:application/pdf"):
        return "image"
    if len(value) > _MAX_PATH or "\n" in value or not (end := _SUFFIX.search(value.rstrip())):
        return None
    suffix = f".{end[1].lower()}"
    return "image" if suffix in SUFFIXES else _MEDIA.get(suffix)


def pictures_of(value: Any) -> list[Picture]:
    pictures = []
    for item in listed(value):
        if isinstance(item, dict) and not is_one_image(item) and kind_of_file(item):
            pictures += [
                p for v in item.values() if kind_of_file(v) == "image" for p in pictures_of(v)
            ]
        elif not is_empty(item):
            pictures += map(picture_of, _paths(item))
    return pictures


def is_one_image(fields: dict[str, Any]) -> bool:
    return any(
        isinstance(fields.get(key), bytes) or kind_of_file(fields.get(key)) for key in _SOURCE
    )


def source_key(fields: dict[str, Any]) -> str | None:
    """The key under which an image's object holds its bytes or its path."""
    return next((key for key in _SOURCE if fields.get(key)), None)


def _paths(value: Any) -> list[Any]:
    """A cell may list several, as in `a.png; b.png`."""
    if not isinstance(value, str) or len(value) > _MAX_PATH:
        return [value]
    pieces = _SEPARATOR.split(value)
    return pieces if len(pieces) > 1 and all(map(kind_of_file, pieces)) else [value]


def picture_of(value: Any) -> Picture:
    while isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):
            return Picture(value.get("path") or _EMBEDDED, value["bytes"])
        value = value.get(source_key(value))
    if isinstance(value, bytes):
        return Picture(_EMBEDDED, value)
    if not (path := text_of(value, "image")):
        raise DataError("image not found: it has neither a path nor bytes")
    if path[:5].lower() == "data:":
        return Picture.from_data_uri(path, _EMBEDDED)
    if _BASE64.fullmatch(path):
        return Picture.from_data_uri(f";base64,{path}", _EMBEDDED)
    return Picture(path)


def not_an_image(kind: str, where: str, advice: str = "") -> DataError:
    return DataError(f"{kind} is not supported: {where}. Only images and text are read{advice}")
