"""Turns that have a type in place of a role: LangChain's, and those of OpenAI's Responses API."""

from typing import Any

_LANGCHAIN = ("human", "ai", "system", "tool", "function")
REASONING = "reasoning"
"""Stands for the role of an item that holds only a model's reasoning."""


def with_role(turn: Any) -> Any:
    """The same turn with a role, as chat formats write it. Anything else stays as it is."""
    if not isinstance(turn, dict) or turn.get("role") or not isinstance(turn.get("type"), str):
        return turn
    kind, rest = turn["type"], {key: value for key, value in turn.items() if key != "type"}
    if kind == "constructor" and isinstance(turn.get("kwargs"), dict):
        return with_role(_opened(rest, "kwargs"))
    if kind in _LANGCHAIN:
        rest = _opened(rest, "data") if isinstance(turn.get("data"), dict) else rest
        if "content" not in rest:
            return turn
        rest.pop("type", None)
        return _with_older_calls(rest) | {"role": kind}
    if kind == "function_call" and turn.get("call_id"):
        return {"role": "assistant", "tool_calls": [turn]}
    if kind == "function_call_output":
        return {"role": "tool", "content": [turn]}
    if kind == REASONING and "summary" in turn:
        return {"role": REASONING, "content": [turn]}
    return turn


def _opened(turn: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in turn.items() if name != key} | dict(turn[key])


def _with_older_calls(turn: dict[str, Any]) -> dict[str, Any]:
    """Older versions of LangChain keep calls only under `additional_kwargs`."""
    more = turn.get("additional_kwargs")
    if turn.get("tool_calls") or not isinstance(more, dict):
        return turn
    calls = {key: more[key] for key in ("tool_calls", "function_call") if key in more}
    rest = {key: value for key, value in more.items() if key not in calls}
    return turn | calls | {"additional_kwargs": rest}
