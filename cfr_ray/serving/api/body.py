"""Parsing a request's body, and the rule for fields that no route implements."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from cfr_ray.errors import InputError
from cfr_ray.serving.protocol import ApiError

MAX_VALUES = 200_000
"""Commas and opening brackets, which bound the values that parsing would have to build."""
# Accepted at any value, since they cannot change an answer.
_IGNORED = {
    "max_tool_calls",  # It counts only OpenAI's built-in tools.
    "metadata",
    "prediction",
    "prompt_cache_breakpoint",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "store",
    "user",
}
_NOTHING: tuple[Any, ...] = (False, "", [], {})
"""What asks for nothing, unless the field is in `_NEUTRAL`. False equals 0."""
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "best_of": (1,),
    "chat_template_kwargs": ({}, {"enable_thinking": False}),
    "function_call": ("none", "auto"),
    "include_reasoning": (True, False),
    "length_penalty": (1,),
    "modalities": (["text"], []),
    "reasoning_effort": ("none", ""),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "thinking": (False, {"type": "disabled"}),
    "truncation": ("disabled", "auto"),  # An input that is too long gets an error either way.
    "typical_p": (1,),
    "verbosity": ("medium",),
}
_SUMMARIES = ("auto", "concise", "detailed")
_NO_REASONING = {
    "context": ("auto", "current_turn", "all_turns"),
    "effort": ("none",),
    "generate_summary": _SUMMARIES,
    "mode": ("standard",),
    "summary": _SUMMARIES,
}
"""The values within `reasoning` that a model which does not reason can meet."""


class Fields(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    @property
    def caller(self) -> str | None:
        """OpenAI's `user`, or the newer field that takes its place."""
        extra = self.model_extra or {}
        user = extra.get("user") or extra.get("safety_identifier")
        return str(user) if user else None

    def unread(self) -> list[str]:
        """The fields that ask for something, and that this class does not have."""
        return [
            name[:100]
            for name, value in (self.model_extra or {}).items()
            if value is not None and name not in _IGNORED and not _asks_for_nothing(name, value)
        ]


def _asks_for_nothing(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        value = {key: each for key, each in value.items() if each is not None}
        if name == "reasoning":
            return all(each in _NO_REASONING.get(key, ()) for key, each in value.items())
    return value in _NEUTRAL.get(name, _NOTHING)


Body = TypeVar("Body", bound=Fields)


def parse(kind: type[Body], data: bytes) -> Body:
    if sum(map(data.count, (b",", b"[", b"{"))) > MAX_VALUES:
        message = f"The body has over {MAX_VALUES:,} commas and opening brackets."
        raise ApiError(413, "body_too_large", message)
    try:
        body = kind.model_validate_json(data)
    except ValidationError as error:
        first = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        steps = [str(step) for step in first["loc"] if "[" not in str(step) and step != "str"]
        param = ".".join(step for step in steps if not step.startswith("_"))[:200] or None
        message = f"{param or 'The body'}: {first['msg'][:300]}."
        raise ApiError(400, "invalid_value", message, param) from None
    for name in body.unread():
        raise unsupported(name)
    return body


def unsupported(name: str, reason: str = "would change the answer") -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{name} is not supported, and {reason}.", name)


def invalid(name: str, cause: str | InputError) -> ApiError:
    return ApiError(400, "invalid_value", f"{name}: {str(cause).rstrip('.')}.", name)
