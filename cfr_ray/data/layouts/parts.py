"""A turn's content: text, or a list of parts such as texts and images."""

import re
from typing import Any

from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.columns import first_key, plain
from cfr_ray.data.fields.ignored_keys import report_image, report_inner
from cfr_ray.data.fields.pictures import kind_of_file, not_an_image, picture_of
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty, json_text, text_of
from cfr_ray.data.layouts.base import Message
from cfr_ray.data.sample import split_markers
from cfr_ray.errors import DataError

_IMAGE = ("imageurl", "image", "url", "path", "source", "inlinedata", "filedata", "file", "value")
_DOCUMENTS = ("file", "inputfile", "document")
_TEXT = ("text", "value", "content", "refusal")
_TAG = re.compile(r"<(?:img|image)>([^<>\n]{1,2048})</(?:img|image)>")
_PART_TYPE = re.compile("[a-z][a-zA-Z_-]*")


def user_message(text: str) -> Message:
    """`<image>` marks an image's place, and `<img>path</img>` also names it."""
    message, done = Message("user", []), 0
    for tag in _TAG.finditer(text) if "</im" in text else ():
        if kind_of_file(tag[1]) == "image" or "://" in tag[1]:
            message.parts += [*split_markers(text[done : tag.start()]), None]
            message.images.append(picture_of(tag[1]))
            done = tag.end()
    message.parts += split_markers(text[done:])
    return message


def content_message(row: Row, outer: str, role: str, content: Any) -> Message:
    pieces: list[Any] = content if isinstance(content, list) else [content]
    kinds = [*map(kind_of_part, pieces)]
    if role == "assistant" and None in kinds and isinstance(content, list | dict):
        if isinstance(content, list) and row.settings.lists != "json":
            _refuse_unknown_parts(pieces, kinds)
        return Message(role, [json_text(content, "answer")])
    message = Message(role, [])
    for piece, kind in zip(pieces, kinds, strict=True):
        if kind in ("video", "audio"):
            raise not_an_image(kind, "a turn has such a part")
        if kind in ("reasoning", "thinking"):
            report_inner(row, outer, {kind: piece}, [kind])
            continue
        if isinstance(piece, dict):
            source = first_key(piece, _IMAGE if kind == "image" else _TEXT)
            if kind not in ("image", "text") or (kind == "text" and source is None):
                raise DataError(f"unsupported content part: {piece.get('type') or quoted(piece)}")
            report_inner(
                row, outer, piece, [k for k in piece if k not in ("type", "index", source)]
            )
            piece = None if source is None else piece[source]
            if kind == "image":
                report_image(row, f"{outer}.{source}", piece)
        if kind == "image":
            message.parts.append(None)
            message.images += [] if is_empty(piece) else [picture_of(piece)]
        # Markers count only where a turn has no image parts to place its images.
        elif role == "user" and "image" not in kinds:
            message.extend(user_message(text_of(piece, "turn")))
        else:
            message.parts.append(text_of(piece, "turn"))
    return message


def _refuse_unknown_parts(pieces: list[Any], kinds: list[str | None]) -> None:
    """A reply's list is a JSON answer, unless its items look like parts."""
    objects = [(p, kind) for p, kind in zip(pieces, kinds, strict=True) if isinstance(p, dict)]
    has_known_part = any(kind for _, kind in objects)
    for piece in (piece for piece, kind in objects if kind is None):
        name = piece.get("type")
        if has_known_part or (isinstance(name, str) and _PART_TYPE.fullmatch(name)):
            raise DataError(
                f"unsupported content part: {name or quoted(piece)}. Remove it, or pass "
                f"{setting('lists', 'json')} to learn the reply's whole list as JSON"
            )


def kind_of_part(piece: Any) -> str | None:
    """A part's type without its variants, or None for a value that is no part."""
    if not isinstance(piece, dict):
        return "text" if piece is None or type(piece) is str else None
    if piece.get("thought") is True:  # Gemini's.
        return "thinking"
    given = [k for k, v in piece.items() if v is not None and not plain(k).startswith("thought")]
    name = plain(str(piece.get("type") or (given[0] if len(given) == 1 else ""))[:40])
    if match := re.search("image|video|audio|reasoning|thinking|text", name):
        return match[0]
    if piece.get("type") == "refusal":
        return "text"
    return "image" if name in ("inlinedata", "filedata", *_DOCUMENTS) else None
