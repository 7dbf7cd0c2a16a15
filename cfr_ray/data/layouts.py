"""From a row's fields to a sample: conversations, Alpaca, and plain question and answer."""

import math
from collections.abc import Mapping
from typing import Any

from cfr_ray.data.columns import Columns, plain
from cfr_ray.data.images import Picture
from cfr_ray.data.json_rows import DECODER
from cfr_ray.data.sample import Part, Sample, check_text, conversation, split_markers
from cfr_ray.errors import DataError

_ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
}
Message = tuple[str, list[Part]]


def to_sample(
    fields: Mapping[str, Any], columns: Columns, question: str | None, number: int, place: str
) -> Sample:
    """`question` stands in where the row has none."""
    row = {role: fields[name] for role, name in columns.assign(tuple(fields)).items()}
    images = [_picture(image) for image in _listed(row.get("image")) if image not in (None, "")]
    answers = _answers(row.get("answer"))
    messages: list[Message] = []
    if system := _text(row.get("system"), "system prompt"):
        messages.append(("system", [system]))
    if "turns" in row:
        inline: list[Picture] = []
        messages += [_message(message, inline) for message in _listed(row["turns"])]
        if inline and images:
            raise DataError("images in two places: both in the messages and in their own key")
        images += inline
        if messages and messages[-1][0] == "assistant":
            last = "\n".join(part for part in messages.pop()[1] if part).strip()
            answers = tuple(dict.fromkeys([last, *answers])) if last else answers
    else:
        for pair in _listed(row.get("history")):
            if not isinstance(pair, list) or len(pair) != 2:
                raise DataError("unreadable history: expected [question, answer] pairs")
            messages.append(("user", split_markers(_text(pair[0], "question"))))
            messages.append(("assistant", [_text(pair[1], "answer")]))
        asked = split_markers(_text(row.get("question"), "question"))
        if not any(part and part.strip() for part in asked):
            if question is None and not (images and "question" in row and None in asked):
                raise DataError(f"no question: {_lacking('question', row, fields)}")
            asked.append(question or "")
        messages.append(("user", asked + split_markers(_text(row.get("context"), "input"))))
    given = row.get("id")
    identity = given if type(given) is int else _text(given, "id") or number
    return Sample(conversation(messages, len(images)), tuple(images), answers, identity, place)


def no_answer(fields: Mapping[str, Any], columns: Columns) -> DataError:
    row = columns.assign(tuple(fields))
    if "turns" in row:
        return DataError("no answer: the conversation must end with the assistant's text")
    return DataError(f"no answer: {_lacking('answer', row, fields)}")


def _lacking(role: str, row: Mapping[str, Any], fields: Mapping[str, Any]) -> str:
    if role in row:
        return "it is empty"
    other = (
        ", give one with --set data.question=TEXT, or classify with --config cpu-lear"
        if role == "question"
        else ""
    )
    return (
        f"the row has {', '.join(map(repr, list(fields)[:12])) or 'no keys'}. "
        f"Name the column with --set data.columns.{role}=NAME{other}"
    )


def _listed(value: Any) -> list[Any]:
    """A list, which a table's cell may spell as JSON, or a single value as a list."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        try:
            value = DECODER.decode(value)
        except (ValueError, RecursionError):
            raise DataError(f"not valid JSON: the cell {value[:40]!r}") from None
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        check_text(value)
        return value.replace("\r\n", "\n").replace("\r", "\n").strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise DataError(f"not text: the {what} is a {type(value).__name__}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _answers(value: Any) -> tuple[str, ...]:
    values = value if isinstance(value, list) else [value]
    # VQA files list their answers as {"answer": …}.
    texts = [_text(v.get("answer", v) if isinstance(v, dict) else v, "answer") for v in values]
    return tuple(dict.fromkeys(text for text in texts if text))


def _picture(value: Any) -> Picture:
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):
            return Picture(value.get("path") or "the embedded image", value["bytes"])
        value = value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return Picture("the embedded image", value)
    if not (path := _text(value, "image")):
        raise DataError("image not found: it has neither a path nor bytes")
    if path[:5].lower() == "data:":
        return Picture.from_data_uri(path, "the embedded image")
    return Picture(path)


def _message(message: Any, inline: list[Picture]) -> Message:
    if not isinstance(message, dict):
        raise DataError("unreadable conversation: each turn needs a role and its content")
    keys = {plain(key): value for key, value in message.items() if value is not None}
    speaker = keys.get("role", keys.get("from"))
    if not (role := _ROLES.get(plain(speaker))):
        raise DataError(f"unknown role: {speaker!r}. Use {', '.join(_ROLES)}")
    if keys.get("toolcalls") or keys.get("functioncall"):
        raise DataError("tool call: only text answers can be learned")
    content = keys.get("content", keys.get("value"))
    pieces: list[Any] = content if isinstance(content, list) else [content]
    # Markers count only where a turn has no image parts to place its images.
    marked = role == "user" and not any(map(_is_image, pieces))
    parts: list[Part] = []
    for piece in pieces:
        if _is_image(piece):
            parts.append(None)
            if source := next(filter(None, map(piece.get, _IMAGE_KEYS)), None):
                inline.append(_picture(source))
            continue
        if isinstance(piece, dict) and piece.get("text") is None:
            raise DataError(f"unsupported content part: {piece.get('type')!r}")
        text = _text(piece["text"] if isinstance(piece, dict) else piece, "turn")
        parts += split_markers(text) if marked else [text]
    return role, parts


_IMAGE_KEYS = ("image_url", "image", "url", "path")


def _is_image(piece: Any) -> bool:
    return isinstance(piece, dict) and piece.get("type") in ("image", "image_url", "input_image")
