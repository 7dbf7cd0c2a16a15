"""Request bodies in OpenAI's shape, checked and turned into questions for a replica."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Part, Sample, conversation
from cfr_ray.errors import DataError, InputError
from cfr_ray.inference.expert_set import AUTO
from cfr_ray.inference.runner import Sampling

MAX_MESSAGES = 512
# Accepted at any value, since they cannot change an answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Not supported, and accepted only at the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
Stop = Annotated[str, StringConstraints(min_length=1, max_length=256)]


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(status, code, message, param)
        self.status, self.code, self.message, self.param = status, code, message, param

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


@dataclass(frozen=True)
class Question:
    sample: Sample
    expert: str
    sampling: Sampling = Sampling()
    stream: bool = False
    route_only: bool = False
    classify: bool = False


@dataclass(frozen=True)
class Update:
    """A replica's answer so far."""

    cfr: dict[str, Any]
    text: str = ""
    """What is new since the last update."""
    finish_reason: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    probabilities: dict[str, float] | None = None
    first_token_seconds: float = 0.0
    routing_seconds: float = 0.0


@dataclass(frozen=True)
class ReplicaState:
    name: str
    release: int
    experts: list[str]
    has_base: bool
    problem: str | None
    running: int
    waiting: int
    batch_sizes: dict[int, int]
    """How many steps ran at each batch size."""


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)


class _ImageUrl(_Body):
    url: str


class _TextPart(_Body):
    type: Literal["text"]
    text: str


class _ImagePart(_Body):
    type: Literal["image_url"]
    image_url: _ImageUrl | str


class _Message(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: (
        Annotated[
            list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]],
            Field(max_length=MAX_MESSAGES, fail_fast=True),
        ]
        | str
    )
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None


class _StreamOptions(_Body):
    include_usage: bool | None = None


Messages = Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatBody(_Body):
    model: str = AUTO
    messages: Messages
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    ignore_eos: bool | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4, fail_fast=True)] | None = None

    def question(self, *, route_only: bool = False) -> Question:
        sampling = Sampling(
            self.max_completion_tokens or self.max_tokens,
            self.temperature or 0.0,
            1.0 if self.top_p is None else self.top_p,
            self.seed,
            (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            bool(self.ignore_eos),
        )
        return Question(_sample(self.messages), self.model, sampling, bool(self.stream), route_only)


class ClassifyBody(_Body):
    model: str = AUTO
    image: str | None = None
    messages: Messages | None = None
    top_k: int = Field(5, ge=1)

    def question(self) -> Question:
        if (self.image is None) == (self.messages is None):
            raise ApiError(400, "invalid_value", "Give either image or messages.", "image")
        part = _ImagePart(type="image_url", image_url=self.image or "")
        messages = self.messages or [_Message(role="user", content=[part])]
        return Question(_sample(messages), self.model, classify=True)


Body = TypeVar("Body", bound=_Body)


def parse(kind: type[Body], data: bytes) -> Body:
    try:
        body = kind.model_validate_json(data)
    except ValidationError as error:
        first = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        steps = [str(step) for step in first["loc"] if "[" not in str(step)]
        param = ".".join(steps)[:200] or None
        message = f"{param or 'The body'}: {first['msg'][:300]}."
        raise ApiError(400, "invalid_value", message, param) from None
    for name, value in (body.model_extra or {}).items():
        if value is not None and name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
            message = f"{name[:100]} is not supported, and would change the answer."
            raise ApiError(400, "unsupported_parameter", message, name[:100])
    return body


def sample_of(messages: object, open_image: Callable[[str], Picture]) -> Sample:
    """For a Python caller, whose images may also be paths."""
    try:
        body = parse(ChatBody, json.dumps({"messages": messages}).encode())
        return _sample(body.messages, open_image)
    except ApiError as error:
        raise InputError(error.message) from None
    except TypeError as error:
        raise InputError(f"messages: {error}. Give an image as a path or a data: URI.") from None


def _sample(messages: list[_Message], open_image: Callable[[str], Picture] | None = None) -> Sample:
    pictures: list[Picture] = []
    turns: list[tuple[str, list[Part]]] = []
    try:
        for message in messages:
            parts: list[Part] = []
            for part in [message.content] if isinstance(message.content, str) else message.content:
                if isinstance(part, _ImagePart):
                    pictures.append(_picture(part, f"image {len(pictures) + 1}", open_image))
                    parts.append(None)
                else:
                    parts.append(part if isinstance(part, str) else part.text)
            turns.append(("system" if message.role == "developer" else message.role, parts))
        return Sample(conversation(turns, len(pictures)), tuple(pictures))
    except DataError as error:
        raise ApiError(400, error.code, f"{error}.", "messages") from None


def _picture(part: _ImagePart, name: str, open_image: Callable[[str], Picture] | None) -> Picture:
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    if url[:5].lower() != "data:":
        if open_image:
            return open_image(url)
        raise DataError(f"{name} must be a data: URI. The server opens no URL or path")
    return Picture.from_data_uri(url, name)
