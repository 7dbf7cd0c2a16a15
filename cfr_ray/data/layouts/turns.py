"""Turns as chat formats write them: a speaker, and text or a list of parts."""

import re
from typing import Any

from cfr_ray.config.settings import speaker_name
from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.columns import plain
from cfr_ray.data.fields.ignored_keys import report_inner
from cfr_ray.data.fields.pictures import kind_of_file, not_an_image, picture_of, pictures_of
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import any_text, is_empty, json_text, listed, parsed, text_of, truth
from cfr_ray.data.layouts.base import Message
from cfr_ray.data.layouts.tool_use import (
    call_of,
    calls_of,
    is_call_part,
    is_result_part,
    result_text,
)
from cfr_ray.data.sample import split_markers
from cfr_ray.errors import DataError

_ROLES = {
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bing", "bard", "claude"], "assistant"),
    **dict.fromkeys(["model", "bot", "chatbot", "ai"], "assistant"),
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
}
_CALL = "call"
"""Stands for the role of an assistant's turn whose whole content is its calls."""
_TOOL_ROLES = {
    **dict.fromkeys(["functioncall", "toolcall"], _CALL),
    **dict.fromkeys(["functionresponse", "toolresponse", "toolresult"], "tool"),
}
_CALLS = ("toolcalls", "functioncall")
_SPEAKER = ("role", "from", "speaker", "author")
_CONTENT = ("content", "value", "text", "parts", "message")
_WEIGHT = ("weight", "loss", "lossweight", "train", "training")
_IMAGE = ("imageurl", "image", "url", "path", "source", "inlinedata", "filedata", "value")
_TAG = re.compile(r"<(?:img|image)>([^<>\n]{1,2048})</(?:img|image)>")


def are_turns(value: Any) -> bool:
    """Whether it is a turn or a list of turns, which a table's cell may spell as text."""
    if isinstance(value, str):
        value = parsed(value) if value[:1] == "[" else None
    first = value[0] if isinstance(value, list) and value else value
    keys = {*map(plain, first)} if isinstance(first, dict) else set()
    return not (keys.isdisjoint(_SPEAKER) or keys.isdisjoint(_CONTENT + _CALLS))


def read_turns(row: Row, key: str) -> list[Message]:
    turns = listed(row.fields[key])
    if not all(isinstance(turn, dict) for turn in turns):
        raise DataError(f"unreadable conversation: {key!r} is not a list of turns with roles")
    roles = _roles(row, key, turns)
    messages: list[Message] = []
    for turn, role in zip(turns, roles, strict=True):
        for message in _messages(row, key, turn, role):
            last = messages[-1] if messages else None
            # Some formats give the text and each call of one reply as turns of their own.
            joins = message.calls and not message.text and message.role == "assistant"
            if joins and last and (last.role, last.learned) == (message.role, message.learned):
                last.calls += message.calls
            else:
                messages.append(message)
    return messages


def history_of(row: Row) -> list[Message]:
    """Earlier turns under a key of their own."""
    if (key := row.key("history")) is None:
        return []
    if are_turns(value := row.use("history", key)):
        return read_turns(row, key)
    messages = []
    for pair in listed(value):
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(f"unreadable history: {key!r} should hold [question, answer] pairs")
        asked, answered = text_of(pair[0], "question"), text_of(pair[1], "answer")
        messages += [user_message(asked), Message("assistant", [answered])]
    return messages


def system_of(row: Row) -> str:
    """The system prompt under a key of its own, as text, as parts or as a turn."""
    if (key := row.key("system")) is None:
        return ""
    value = row.use("system", key)
    if isinstance(value, dict) and (content := _key(value, _CONTENT)):
        value = value[content]
    if isinstance(value, list) and all(isinstance(p, dict) and _kind(p) == "text" for p in value):
        return _content(row, key, "system", value).text
    return any_text(value, "system prompt")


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


def _key(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    present = {plain(key): key for key, value in fields.items() if value is not None}
    return next((present[name] for name in names if name in present), None)


def _roles(row: Row, key: str, turns: list[dict[str, Any]]) -> list[str]:
    known, roles = _ROLES | row.settings.roles, list[str]()
    guessed: dict[str, str] = {}
    for turn in turns:
        if (speaker := _key(turn, _SPEAKER)) is None:
            raise DataError(f"unreadable conversation: a turn has {quoted(turn)}, and no role")
        name = speaker_name(turn[speaker])
        if not (role := known.get(name) or _TOOL_ROLES.get(plain(name))):
            if not name:
                raise DataError(f"unknown role: {turn[speaker]!r}")
            guessed.setdefault(name, "assistant" if roles[-1:] == ["user"] else "user")
        roles.append(role or guessed[name])
    if guessed:
        advice = " ".join(setting(f"roles.{name}", role) for name, role in guessed.items())
        raise DataError(f"unknown role: {quoted(guessed)} in {key!r}. Pass {advice} if that fits")
    return roles


def _messages(row: Row, outer: str, turn: dict[str, Any], role: str) -> list[Message]:
    """Anthropic puts tools' results among the parts of a user's turn."""
    key = _key(turn, _CONTENT)
    if key is None or not isinstance(turn[key], list) or not any(map(is_result_part, turn[key])):
        return [_message(row, outer, turn, role)]
    messages = []
    for part in filter(is_result_part, turn[key]):
        call_id = text_of(part.get("tool_use_id"), "tool call's id")
        messages.append(Message("tool", [result_text(part.get("content"))], call_id=call_id))
    rest = [part for part in turn[key] if not is_result_part(part)]
    return messages + ([_message(row, outer, turn | {key: rest}, role)] if rest else [])


def _tool_use(
    row: Row, outer: str, turn: dict[str, Any], role: str, content: Any
) -> tuple[Message, set[str | None]]:
    """The turn's content with any calls or result, and the further keys that these took."""
    if role == _CALL:
        return Message("assistant", [], calls=calls_of(content)), set()
    if role == "tool":
        key = _key(turn, ("toolcallid", "callid"))
        call_id = text_of(turn[key], "tool call's id") if key else ""
        return Message(role, [result_text(content)], call_id=call_id), {key, "name"}
    calls = []
    if isinstance(content, list) and any(map(is_call_part, content)):
        calls = [call_of(part) for part in content if is_call_part(part)]
        content = [part for part in content if not is_call_part(part)]
    message = _content(row, outer, role, content)
    keys = [key for key in turn if plain(key) in _CALLS]
    message.calls = calls + [call for key in keys for call in calls_of(turn[key])]
    return message, {*keys}


def _message(row: Row, outer: str, turn: dict[str, Any], role: str) -> Message:
    content, weight, mask = _key(turn, _CONTENT), _key(turn, _WEIGHT), _key(turn, ("masked",))
    if content is None and not any(plain(key) in _CONTENT + _CALLS for key in turn):
        raise DataError(f"unreadable conversation: a turn has {quoted(turn)}, and no content")
    message, taken = _tool_use(row, outer, turn, role, None if content is None else turn[content])
    weighs = truth(turn[weight]) if weight else None
    if message.role == "assistant":
        message.learned = weighs is not False and not (mask and truth(turn[mask]))
    used = {_key(turn, _SPEAKER), content, mask, weight if weighs is not None else None}
    others = [key for key in turn if key not in used and key not in taken]
    for key in others[:]:
        if (kind := kind_of_file(turn[key])) == "image":
            pictures = pictures_of(turn[key])
            message.parts[:0] = [None] * (len(pictures) - message.parts.count(None))
            message.images += pictures
            others.remove(key)
        elif kind:
            raise not_an_image(kind, f"a turn has {key!r}")
    if message.images:
        row.use("image", outer)
    report_inner(row, outer, turn, others)
    return message


def _content(row: Row, outer: str, role: str, content: Any) -> Message:
    pieces: list[Any] = content if isinstance(content, list) else [content]
    kinds = [*map(_kind, pieces)]
    if role == "assistant" and None in kinds and isinstance(content, list | dict):
        return Message(role, [json_text(content, "answer")])
    message = Message(role, [])
    for piece, kind in zip(pieces, kinds, strict=True):
        if kind in ("video", "audio"):
            raise not_an_image(kind, "a turn has such a part")
        if kind in ("reasoning", "thinking"):
            report_inner(row, outer, {kind: piece}, [kind])
            continue
        if isinstance(piece, dict):
            source = _key(piece, _IMAGE if kind == "image" else ("text", "value", "content"))
            if kind not in ("image", "text") or (kind == "text" and source is None):
                raise DataError(f"unsupported content part: {piece.get('type') or quoted(piece)}")
            report_inner(row, outer, piece, piece.keys() - {"type", "index", source})
            piece = None if source is None else piece[source]
        if kind == "image":
            message.parts.append(None)
            message.images += [] if is_empty(piece) else [picture_of(piece)]
        # Markers count only where a turn has no image parts to place its images.
        elif role == "user" and "image" not in kinds:
            message.extend(user_message(text_of(piece, "turn")))
        else:
            message.parts.append(text_of(piece, "turn"))
    return message


def _kind(piece: Any) -> str | None:
    """A part's type without its variants, or None for a value that is no part."""
    if not isinstance(piece, dict):
        return "text" if piece is None or type(piece) is str else None
    given = [key for key, value in piece.items() if value is not None]
    name = plain(str(piece.get("type") or (given[0] if len(given) == 1 else ""))[:40])
    match = re.search("image|video|audio|reasoning|thinking|text", name)
    return match[0] if match else "image" if name in ("inlinedata", "filedata") else None
