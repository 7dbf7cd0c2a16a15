"""Calls of tools and their results, as the common libraries write them."""

from typing import Any

from cfr_ray.data.advice import quoted
from cfr_ray.data.call_text import arguments_of, dumped
from cfr_ray.data.fields.columns import first_key, plain
from cfr_ray.data.fields.ignored_keys import list_inner
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty, json_text, listed, parsed, text_of
from cfr_ray.data.layouts.base import Message
from cfr_ray.data.sample import ToolCall
from cfr_ray.errors import DataError

# Each is a part's type, or the key that wraps its content.
_CALL_PARTS = ("tooluse", "toolcall", "functioncall")
_RESULT_PARTS = ("toolresult", "toolresponse", "functionresponse", "functioncalloutput")
_NAME = ("name", "toolname", "functionname", "function", "tool")
_ARGUMENTS = ("arguments", "parameters", "input", "args", "params", "toolinput")
_RESULT = ("content", "response", "result", "output", "value")
CALL_ID = ("toolcallid", "callid", "tooluseid")
_NEVER_ARGUMENTS = ("id", "index", "status", "thoughtsignature", "cachecontrol", "caller")


def is_call_part(part: Any) -> bool:
    is_openai = isinstance(part, dict) and part.get("type") == "function" and "function" in part
    return is_openai or _is_part(part, _CALL_PARTS)


def is_result_part(part: Any) -> bool:
    return _is_part(part, _RESULT_PARTS)


def _is_part(part: Any, kinds: tuple[str, ...]) -> bool:
    if not isinstance(part, dict):
        return False
    if isinstance(kind := part.get("type"), str):
        return plain(kind[:40]) in kinds
    return (key := first_key(part, kinds)) is not None and isinstance(part[key], dict)


def calls_of(row: Row, outer: str, value: Any) -> list[ToolCall]:
    """One call or a list of them, either of which may be JSON text."""
    items = listed(value.strip() if isinstance(value, str) else row.unpadded(outer, value))
    return [call for item in items for call in _calls(row, outer, parsed(item), "")]


def _calls(row: Row, outer: str, call: Any, call_id: str) -> list[ToolCall]:
    """Read a call, or the calls that it wraps. A wrapper may hold the id."""
    if not isinstance(call, dict):
        raise _nameless(call)
    id_key = first_key(call, (*CALL_ID, "id"))
    call_id = call_id or (text_of(call[id_key], "tool call's id") if id_key else "")
    name = first_key(call, _NAME)
    wrapper = first_key(call, ("function",) if name else (*_CALL_PARTS, "value"))
    if wrapper and isinstance(inner := parsed(call[wrapper]), dict | list) and inner:
        list_inner(row, f"{outer}.call", call, {wrapper, id_key, "type"})
        return [found for each in listed(inner) for found in _calls(row, outer, each, call_id)]
    if name is None or not (tool := text_of(call[name], "tool's name")):
        raise _nameless(call)

    key = first_key(call, _ARGUMENTS)
    used = {name, key, id_key, "type"}
    others = [k for k in call if not (k in used or is_empty(call[k]))]
    if key is None and (unknown := [k for k in others if plain(k) not in _NEVER_ARGUMENTS]):
        raise DataError(
            f"broken tool call: {tool!r} has {quoted(unknown)}, and no 'arguments'. Put its "
            "arguments under that key"
        )
    list_inner(row, f"{outer}.call", call, used)
    arguments = "" if key is None else call[key]
    text = arguments if isinstance(arguments, str) else json_text(arguments, "tool call")
    return [ToolCall(tool, dumped(arguments_of(ToolCall(tool, text))), call_id)]


def _nameless(value: Any) -> DataError:
    return DataError(
        f"broken tool call: expected JSON with a name and arguments, not {str(value)[:80]!r}"
    )


def result_of(row: Row, outer: str, part: dict[str, Any]) -> Message:
    """The tool's turn that a part stands for."""
    if (wrapper := first_key(part, _RESULT_PARTS)) and isinstance(part[wrapper], dict):
        list_inner(row, f"{outer}.result", part, {wrapper, "type"})
        part = part[wrapper]
    key, id_key = first_key(part, _RESULT), first_key(part, (*CALL_ID, "id"))
    list_inner(row, f"{outer}.result", part, {key, id_key, first_key(part, _NAME), "type"})
    call_id = text_of(part[id_key], "tool call's id") if id_key else ""
    content = row.unpadded(outer, key and part[key])
    if wrapper and isinstance(content, list):  # Bedrock's text parts have no type.
        content = [{"type": "text", **p} if _is_bare_text(p) else p for p in content]
    return Message("tool", [result_text(row, outer, content)], call_id=call_id)


def _is_bare_text(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"text"}


def result_text(row: Row, outer: str, value: Any) -> str:
    """Text, text parts, or any other structure as JSON."""
    if not isinstance(value, list | dict):
        return text_of(value, "tool's result")
    value = row.unpadded(outer, value)
    kinds = [part.get("type") if isinstance(part, dict) else None for part in listed(value)]
    if isinstance(value, list) and any(kind in ("image", "image_url") for kind in kinds):
        raise DataError("misplaced image: a tool's result has one, and only a user's turn can")
    if not (isinstance(value, list) and kinds and all(kind == "text" for kind in kinds)):
        return json_text(value, "tool's result")
    texts = []
    for part in value:
        key = first_key(part, ("text", "value", "content"))
        list_inner(row, f"{outer}.result", part, {key, "type"})
        texts.append(text_of(key and part[key], "tool's result"))
    return "\n".join(texts)
