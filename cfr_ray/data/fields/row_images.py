"""A row's images: under a usual or numbered name, or under any key whose value is one."""

import re
from collections.abc import Sequence
from functools import lru_cache

from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.ignored_keys import report_image
from cfr_ray.data.fields.pictures import kind_of_file, not_an_image, pictures_of
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty, truth
from cfr_ray.data.image_files import ImageFiles
from cfr_ray.data.images import Picture
from cfr_ray.errors import DataError

_IMAGE = "(?:image|img|picture|pic|photo|figure)s?"
_HANDLE = "(?:id|idx|index|name|file|filename|path|url|uri|link|key|ref|no|number)s?"
_NAMES = re.compile(
    rf"{_IMAGE}(?:path|file)?(?P<number>\d+)|(?P<image>{_IMAGE}(?:{_HANDLE})?|imid)"
    rf"|(?P<media>video|audio)s?(?P<handle>{_HANDLE})?"
)
_PLACEHOLDER = re.compile(
    r"<\|?(?:image|img)[ _]?\d+\|?>|<\|(?:image|image_pad|vision_start)\|>|<ImageHere>"
    r"|<start_of_image>|\[(?:IMG|IMAGE)\d*\]|^<(?P<media>video|audio)>|<(?P<last>video|audio)>$"
)
_CITING = re.compile("source|url|link|ref|cit|title|origin|meta")
_LONGEST_NAME = 2048


@lru_cache(4096)
def _named(key: str) -> dict[str, str | None]:
    match = _NAMES.fullmatch(plain(key))
    return match.groupdict() if match else {}


def keyed_images(row: Row, inline: Sequence[Picture], files: ImageFiles) -> list[Picture]:
    """Those under the row's own keys. `inline` are those in its text or its messages."""
    usual, others = row.keys("image"), row.others()
    if usual and "image" in row.columns.mapped:
        keys = usual
    else:
        numbered = [key for key in others if _named(key).get("number") and _is_image(row, key)]
        keys = [key for key in usual if not is_empty(row.fields[key])]
        ambiguous = len(keys) > 1
        keys += sorted(numbered, key=lambda key: int(_named(key)["number"] or 0))
        rest = [key for key in others if key not in keys and _is_image(row, key)]
        if ambiguous or (rest and not (inline if not keys else _found(row, keys[0], files))):
            keys = _choose(row, keys + rest, files)
    for key in usual:
        if is_empty(row.fields[key]):
            row.use("image", key)
    images = [picture for key in keys for picture in pictures_of(row.fields[key])]
    for key in keys:
        if (kind := kind_of_file(row.fields[key])) in ("video", "audio"):
            raise not_an_image(kind, f"{key!r} holds one")
        report_image(row, key, row.use("image", key))
    if inline and images:
        if [*map(_file_name, images)] != [*map(_file_name, inline)]:
            raise DataError(
                f"images in two places: both in the text and in {quoted(keys)}. "
                f"Pass {row.ignoring(*keys)} to use those in the text"
            )
        return []
    return images


def _is_image(row: Row, key: str) -> bool:
    """A PDF under a key such as `source` is only cited."""
    value = row.fields[key]
    is_cited = _CITING.search(plain(key)) and ".pdf" in str(value)[:_LONGEST_NAME].lower()
    return kind_of_file(value) == "image" and not is_cited


def _found(row: Row, key: str, files: ImageFiles) -> tuple[object, ...]:
    """What identifies each of a key's images, or nothing unless all are there."""
    found = tuple(p.data or files.locate(p.name) for p in pictures_of(row.fields[key]))
    return found if all(found) else ()


def _choose(row: Row, keys: list[str], files: ImageFiles) -> list[str]:
    """A path beside an embedded image is only its name, and two keys may name one file."""
    embedded = [key for key in keys if any(p.data for p in pictures_of(row.fields[key]))]
    distinct: dict[tuple[object, ...], str] = {}
    for key in embedded or keys:
        distinct.setdefault(_found(row, key, files), key)
    missing = distinct.pop((), None)
    if missing is not None and not distinct and missing not in row.keys("image"):
        cause = files.not_found(pictures_of(row.fields[missing])[0].name)
        raise DataError(
            f"{cause}{'.' * (cause[-1] != '?')} It is named by {missing!r}: if the rows need no "
            f"image, pass {row.ignoring(missing)} instead"
        )
    if len(chosen := list(distinct.values())) > 1:
        row.warn(
            "images",
            f"{quoted(chosen)} all hold images, so the model sees them all. "
            f"Pass {setting('columns.image', chosen[0])} to show it only the first",
        )
    # Of several keys that hold images, one with a missing file must not pass as a shorter row.
    if missing is not None and chosen and _is_sibling(missing, chosen[0]):
        return [missing]
    return chosen or keys[:1]


def _is_sibling(key: str, other: str) -> bool:
    """Like `left_image` and `right_image`, but not `image_url` and `image_name`."""
    first, second = (re.split(r"[\s_-]+", each.lower()) for each in (key, other))
    return len(first) == len(second) > 1 and first[-1] == second[-1]


def _file_name(picture: Picture) -> str:
    return picture.name.replace("\\", "/").rpartition("/")[2]


def refuse_unseen(row: Row, texts: Sequence[str], files: ImageFiles, *, has_images: bool) -> None:
    """Refuse a row that is about a video, a sound, or an image that it does not give."""
    placeholders = [match for text in texts for match in _PLACEHOLDER.finditer(text)]
    for match in placeholders:
        if kind := match["media"] or match["last"]:
            raise not_an_image(kind, f"the text has {match[0]}")
    for key in row.spare():
        name, value = _named(key), row.fields[key]
        held = kind_of_file(value)
        if truth(value) is False and not name.get("image"):
            continue
        if kind := (held if held != "image" else None) or name.get("media"):
            # Beside an image, such a key usually says where the frame came from.
            if not has_images or (held and name.get("media") and not name["handle"]):
                advice = f". Pass {row.ignoring(key)} to learn the rows without it"
                raise not_an_image(kind, f"the row has {key!r}", advice)
            row.warn(key, f"{key!r} is ignored, since {kind} is not supported")
        elif (name.get("image") or name.get("number")) and not has_images:
            raise DataError(f"image not found: {_by_id(row, key, files)}")
    if placeholders and not has_images:
        raise DataError(
            f"image not found: the text has {placeholders[0][0]}, and none of the keys "
            f"{quoted(row.fields)} holds an image"
        )


def _by_id(row: Row, key: str, files: ImageFiles) -> str:
    value, use = str(row.fields[key])[:200], setting("columns.image", key)
    text = f"{key!r} is {value!r}, which is not an image file"
    if files.locate(value):
        return f"{text}. Pass {use} to use the file of that name"
    if root := files.root_for(value):
        return f"{text}. Pass {use} {setting('images', root)} to use the file of that name"
    return f"{text}. Add a key with its path, or pass {row.ignoring(key)} if the rows need no image"
