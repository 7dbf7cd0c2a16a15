"""Tools' definitions, as OpenAI, Anthropic, Gemini, Bedrock and ShareGPT files write them."""

from collections.abc import Sequence
from typing import Any

from cfr_ray.data.advice import setting
from cfr_ray.data.fields.columns import first_key, plain
from cfr_ray.data.fields.ignored_keys import list_inner
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.values import is_empty, json_text, listed, parsed
from cfr_ray.data.layouts.base import Message
from cfr_ray.errors import DataError

_SCHEMA = ("parameters", "input_schema", "inputSchema", "parametersJsonSchema")
_WRAPPERS = ("function", "toolspec", "functiondeclarations", "tools")


def tools_of(row: Row, messages: Sequence[Message]) -> tuple[str, ...]:
    """The row's definitions in OpenAI's form. A `tools` column that holds none is left alone."""
    _refuse_stray_results(messages)
    called = [call.name for message in messages for call in message.calls]
    tools: dict[str, dict[str, Any]] = {}
    for key in [key for key in row.spare() if plain(key) in ("tools", "functions", "toolconfig")]:
        given = _unwrapped(row, key, row.unpadded(key, row.fields[key]))
        functions = [
            found
            for tool, is_wrapped in given
            if (found := _function(tool, is_sure=is_wrapped or bool(called)))
        ]
        if len(functions) == len(given):
            row.use("tools", key)
            tools |= {function["name"]: function for function in functions}
        elif called and plain(key) != "toolconfig":
            raise DataError(
                f"broken tools: {key!r} should list JSON objects that each name a function. Fix "
                f"it, or pass {row.ignoring(key)} to learn the calls without definitions"
            )
    if tools and (unknown := [name for name in called if name not in tools]):
        row.warn("unknown tool", f"{unknown[0]!r} is called, and is not among the row's tools")
    return tuple(json_text({"type": "function", "function": f}, "tool") for f in tools.values())


def _unwrapped(row: Row, key: str, value: Any, is_wrapped: bool = False) -> list[tuple[Any, bool]]:
    """Each definition in the value, and whether a key such as `function` wrapped it."""
    found = []
    for item in map(parsed, listed(value.strip() if isinstance(value, str) else value)):
        wrapper = first_key(item, _WRAPPERS) if isinstance(item, dict) else None
        if wrapper and item[wrapper] and isinstance(item[wrapper], dict | list):
            list_inner(row, key, item, {wrapper, "type"})
            found += _unwrapped(row, key, item[wrapper], is_wrapped=True)
        else:
            found.append((item, is_wrapped))
    return found


def _function(function: Any, *, is_sure: bool) -> dict[str, Any] | None:
    """In a row with no calls, a bare name could be a hammer's, so a schema must come with it."""
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    if not (is_sure or any(key in function for key in _SCHEMA)):
        return None
    return {
        "parameters" if key in _SCHEMA else key: _schema(value) if key in _SCHEMA else value
        for key, value in function.items()
        if key != "type" and (isinstance(value, dict) or not is_empty(value))
    }


def _schema(value: Any) -> Any:
    """Bedrock puts it under `json`."""
    value = parsed(value)
    is_wrapped = isinstance(value, dict) and value.keys() == {"json"}
    return parsed(value["json"]) if is_wrapped else value


def _refuse_stray_results(messages: Sequence[Message]) -> None:
    is_awaited = False
    for message in messages:
        if message.role != "tool":
            is_awaited = bool(message.calls)
        elif not is_awaited:
            text = "tool result without a call: the turn before it calls no tool"
            if message.speaker:
                advice = setting(f"roles.{message.speaker}", "user")
                text += f". If the calls are written as text, pass {advice} to read it as a user's"
            raise DataError(text)
