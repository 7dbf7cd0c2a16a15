"""OpenAI's `messages`, turned into a sample."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Part, Sample, Spoken, ToolCall, conversation
from cfr_ray.errors import DataError, InputError
from cfr_ray.serving.api.body import Fields, parse
from cfr_ray.serving.protocol import ApiError

MAX_MESSAGES = 512


class _ImageUrl(Fields):
    url: str
    detail: str | None = None


class TextPart(Fields):
    type: Literal["text"]
    text: str


class _RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: _ImageUrl | str

    @classmethod
    def of(cls, url: str, detail: str | None = None) -> "ImagePart":
        return cls(type="image_url", image_url=_ImageUrl(url=url, detail=detail))


class File(Fields):
    file_data: str | None = None
    filename: str | None = None
    file_id: str | None = None
    file_url: str | None = None

    def as_image(self) -> ImagePart:
        """OpenAI takes its data as a data: URI, or as base64 alone."""
        if not self.file_data:
            message = "Send the file itself, as file_data. The server keeps and fetches no files."
            raise ApiError(400, "invalid_value", message, "messages")
        is_uri = self.file_data[:5].lower() == "data:"
        return ImagePart.of(self.file_data if is_uri else f"data:;base64,{self.file_data}")


class _FilePart(Fields):
    type: Literal["file"]
    file: File


_Part = Annotated[TextPart | ImagePart | _FilePart | _RefusalPart, Field(discriminator="type")]


class CalledFunction(Fields):
    name: str
    arguments: str


class Call(Fields):
    id: str | None = None
    function: CalledFunction


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: (
        Annotated[
            list[_Part],
            Field(max_length=MAX_MESSAGES, fail_fast=True),
        ]
        | str
        | None
    ) = None
    tool_calls: Annotated[list[Call], Field(max_length=128, fail_fast=True)] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None

    @property
    def parts(self) -> Sequence[str | TextPart | ImagePart]:
        """The content in order. An earlier refusal is text that the assistant said."""
        content = [self.content] if isinstance(self.content, str) else self.content or []
        said = [part.refusal if isinstance(part, _RefusalPart) else part for part in content]
        parts = [part.file.as_image() if isinstance(part, _FilePart) else part for part in said]
        return [part for part in (*parts, self.refusal) if part]


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class _OnlyMessages(Fields):
    messages: Messages


def sample_of(messages: object, open_image: Callable[[str], Picture]) -> tuple[Sample, list[str]]:
    """For a Python caller, whose images may also be paths. Also returns warnings."""
    try:
        body = parse(_OnlyMessages, json.dumps({"messages": messages}).encode())
        return to_sample(body.messages, open_image), left_out(body.messages)
    except ApiError as error:
        raise InputError(error.message) from None
    except TypeError as error:
        raise InputError(f"messages: {error}. Give an image as a path or a data: URI.") from None


def to_sample(
    messages: Sequence[Message], open_image: Callable[[str], Picture] | None = None
) -> Sample:
    pictures: list[Picture] = []
    turns: list[Spoken] = []
    try:
        for message in messages:
            parts: list[Part] = []
            for part in message.parts:
                if isinstance(part, ImagePart):
                    pictures.append(_picture(part, f"image {len(pictures) + 1}", open_image))
                    parts.append(None)
                else:
                    parts.append(part if isinstance(part, str) else part.text)
            calls = [
                ToolCall(call.function.name, call.function.arguments or "{}", call.id or "")
                for call in message.tool_calls or ()
            ]
            role = "system" if message.role == "developer" else message.role
            turns.append((role, parts, calls, message.tool_call_id or ""))
        return Sample(conversation(turns, len(pictures)), tuple(pictures))
    except DataError as error:
        raise ApiError(400, error.code, f"{error}.", "messages") from None


def left_out(messages: Sequence[Message]) -> list[str]:
    """A warning, if the messages hold anything that the model is not shown."""
    names = sorted({name for message in messages for name in _unread(message)})[:10]
    return [f"These fields of the messages were left out: {', '.join(names)}."] if names else []


def _unread(message: Message) -> Iterator[str]:
    # A tool's name is in the call that it answers.
    yield from (name for name in message.unread() if (message.role, name) != ("tool", "name"))
    for part in message.parts:
        if not isinstance(part, str):
            yield from part.unread()
        url = part.image_url if isinstance(part, ImagePart) else ""
        if not isinstance(url, str) and url.detail not in (None, "auto"):
            yield "detail"


def _picture(part: ImagePart, name: str, open_image: Callable[[str], Picture] | None) -> Picture:
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    if url[:5].lower() != "data:":
        if open_image:
            return open_image(url)
        raise DataError(f"{name} must be a data: URI. The server opens no URL or path")
    return Picture.from_data_uri(url, name)
