"""Turns as chat formats write them: a speaker, and text or a list of parts."""

from typing import Any

from cfr_ray.config.settings import speaker_name
from cfr_ray.data.advice import quoted, setting
from cfr_ray.data.fields.columns import first_key, plain
from cfr_ray.data.fields.ignored_keys import list_inner, report_image, report_inner
from cfr_ray.data.fields.pictures import kind_of_file, not_an_image, pictures_of
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import any_text, listed, parsed, text_of, truth
from cfr_ray.data.layouts.base import Message
from cfr_ray.data.layouts.parts import content_message, kind_of_part, user_message
from cfr_ray.data.layouts.tool_calls import (
    CALL_ID,
    calls_of,
    is_call_part,
    is_result_part,
    result_of,
    result_text,
)
from cfr_ray.data.layouts.typed_turns import REASONING, with_role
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


def are_turns(value: Any) -> bool:
    """Whether it is a turn or a list of turns, which a table's cell may spell as text."""
    if isinstance(value, str):
        value = parsed(value) if value[:1] == "[" else None
    first = with_role(value[0] if isinstance(value, list) and value else value)
    keys = {*map(plain, first)} if isinstance(first, dict) else set()
    return not (keys.isdisjoint(_SPEAKER) or keys.isdisjoint(_CONTENT + _CALLS))


def read_turns(row: Row, key: str) -> list[Message]:
    turns = [*map(with_role, listed(row.fields[key]))]
    if not all(isinstance(turn, dict) for turn in turns):
        raise DataError(f"unreadable conversation: {key!r} is not a list of turns with roles")
    if REASONING not in row.settings.roles:
        thoughts = [turn for turn in turns if turn.get("role") == REASONING]
        turns = [turn for turn in turns if turn.get("role") != REASONING]
        report_inner(row, key, {REASONING: thoughts}, [REASONING])
    roles = _roles(row, key, turns)
    # A user's turn has a key for calls only where the rows went through Arrow on their way here.
    asked = (turn for turn, role in zip(turns, roles, strict=True) if role == "user")
    row.padded |= any(turn.get("tool_calls", ()) is None for turn in asked)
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
    if isinstance(value, dict) and (content := first_key(value, _CONTENT)):
        list_inner(row, key, value, {content, first_key(value, _SPEAKER)})
        value = value[content]
    are_objects = isinstance(value, list) and all(isinstance(part, dict) for part in value)
    if are_objects and all(kind_of_part(part) == "text" for part in value):
        return content_message(row, key, "system", value).text
    return any_text(value, "system prompt")


def _roles(row: Row, key: str, turns: list[dict[str, Any]]) -> list[str]:
    known, roles = _ROLES | row.settings.roles, list[str]()
    guessed: dict[str, str] = {}
    for turn in turns:
        if (speaker := first_key(turn, _SPEAKER)) is None:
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
    """Anthropic, Gemini and others put tools' results among the parts of a turn."""
    key = first_key(turn, _CONTENT)
    if key is None or not isinstance(turn[key], list) or not any(map(is_result_part, turn[key])):
        return [_message(row, outer, turn, role)]
    messages = [result_of(row, outer, part) for part in turn[key] if is_result_part(part)]
    if rest := [part for part in turn[key] if not is_result_part(part)]:
        return [*messages, _message(row, outer, turn | {key: rest}, role)]
    used = {key, first_key(turn, _SPEAKER)}
    report_inner(row, outer, turn, [each for each in turn if each not in used])
    return messages


def _tool_use(
    row: Row, outer: str, turn: dict[str, Any], role: str, content: Any
) -> tuple[Message, set[str | None]]:
    """The turn's content with any calls or result, and the further keys that these took."""
    if role == _CALL:
        return Message("assistant", [], calls=calls_of(row, outer, content)), set()
    if role == "tool":
        key = first_key(turn, CALL_ID)
        message = Message(role, [result_text(row, outer, content)])
        message.call_id = text_of(turn[key], "tool call's id") if key else ""
        message.speaker = speaker_name(turn[first_key(turn, _SPEAKER) or ""])
        return message, {key, "name"}
    keys = [key for key in turn if plain(key) in _CALLS]
    calls = [call for key in keys for call in calls_of(row, outer, turn[key])]
    pieces = content if isinstance(content, list) else [content]
    if parts := [part for part in pieces if is_call_part(part)]:
        content = [part for part in pieces if not is_call_part(part)]
        # LangChain gives a call both as a part and under `tool_calls`.
        in_parts = calls_of(row, outer, parts)
        calls = in_parts + [call for call in calls if not (call.id and call in in_parts)]
    if role == "assistant" and content == [] and not calls:
        content = "[]"
    message = content_message(row, outer, role, content)
    message.calls = calls
    return message, {*keys}


def _message(row: Row, outer: str, turn: dict[str, Any], role: str) -> Message:
    content, weight, mask = (
        first_key(turn, _CONTENT),
        first_key(turn, _WEIGHT),
        first_key(turn, ("masked",)),
    )
    if content is None and not any(plain(key) in _CONTENT + _CALLS for key in turn):
        raise DataError(f"unreadable conversation: a turn has {quoted(turn)}, and no content")
    message, taken = _tool_use(row, outer, turn, role, None if content is None else turn[content])
    weighs = truth(turn[weight]) if weight else None
    if message.role == "assistant":
        message.learned = weighs is not False and not (mask and truth(turn[mask]))
    used = {first_key(turn, _SPEAKER), content, mask, weight if weighs is not None else None}
    others = [key for key in turn if key not in used and key not in taken]
    for key in others[:]:
        if (kind := kind_of_file(turn[key])) == "image":
            pictures = pictures_of(turn[key])
            report_image(row, f"{outer}.{key}", turn[key])
            message.parts[:0] = [None] * (len(pictures) - message.parts.count(None))
            message.images += pictures
            others.remove(key)
        elif kind:
            raise not_an_image(kind, f"a turn has {key!r}")
    if message.images:
        row.use("image", outer)
    report_inner(row, outer, turn, others)
    return message
