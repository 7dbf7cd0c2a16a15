"""How each route's request goes to the teacher, and how its reply comes back."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationError

from cfr_ray.data.sample import ToolCall
from cfr_ray.errors import TeacherError
from cfr_ray.feedback.log.reply_id import ID_SEPARATOR
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.takeover.envelope import Envelope
from cfr_ray.teacher.client import CHAT
from cfr_ray.teacher.replies import Reply


class Relay:
    """A chat completion. The teacher's reply is passed on, with our id, `model` and `cfr`."""

    PATH: ClassVar[str] = CHAT
    END: ClassVar[str] = "data: [DONE]\n\n"

    def __init__(self, envelope: Envelope, identity: str, cfr: Json) -> None:
        self._envelope, self._identity, self._cfr = envelope, identity, cfr
        self.replies = defaultdict[int, Reply](Reply)
        """What the teacher has said so far, by the index of the choice. The first has the usage."""
        self.has_ended = False
        """Whether the last event that was read is the stream's end."""
        self._is_first = True

    @property
    def is_whole(self) -> bool:
        """Whether the teacher has finished every answer."""
        return bool(self.replies) and all(each.finish_reason for each in self.replies.values())

    def request(self) -> Json:
        """Return the body for the teacher. A stream asks for its usage, which the figures need."""
        body = self._envelope.others
        options = body.get("stream_options") or {}
        if self._envelope.stream and isinstance(options, dict):
            body["stream_options"] = options | {"include_usage": True}
        return body

    def whole(self, reply: Json) -> Json:
        """Read the teacher's whole reply, and return the caller's."""
        Reply.of(reply)
        self._read(reply)
        for each in self.replies.values():
            each.finish_reason = each.finish_reason or "stop"
        return reply | self._own_fields()

    def event(self, event: Json) -> str:
        """Read one of the teacher's events, and return what the caller is sent for it."""
        self._read(event)
        choices = event.get("choices") or []
        options = self._envelope.others.get("stream_options")
        wants_usage = isinstance(options, dict) and options.get("include_usage")
        if not wants_usage and event.pop("usage", None) and not choices:
            return ""
        shown = event | self._own_fields()
        if not (self._is_first or any(choice.get("finish_reason") for choice in choices)):
            del shown["cfr"]
        self._is_first = False
        return f"data: {json.dumps(shown)}\n\n"

    def failure(self, error: ApiError) -> str:
        """Return the event that ends a stream which the teacher broke off."""
        return f"data: {json.dumps(error.body())}\n\n"

    def _own_fields(self) -> Json:
        return {"id": self._identity, "model": self._envelope.model, "cfr": self._cfr}

    def _read(self, event: Json) -> None:
        self.replies[0].add(event)
        for choice in event.get("choices") or ():
            if index := int(choice.get("index") or 0):
                self.replies[index].add({"choices": [choice | {"index": 0}]})


class CompletionRelay(Relay):
    PATH = "/completions"


class ClassifyRelay(Relay):
    """The teacher has no such route, so it gets a chat request, and its answer is the label."""

    labels: Sequence[str] = ()
    """Those of the task's expert, if it has one."""

    def request(self) -> Json:
        asked = self._envelope.others
        image, text = asked.get("image"), asked.get("text")
        parts = [{"type": "image_url", "image_url": {"url": image}}] if image else []
        parts += [{"type": "text", "text": text}] if text else []
        messages = asked.get("messages") or [{"role": "user", "content": parts if image else text}]
        if any(message["role"] in ("system", "developer") for message in messages):
            return {"messages": messages}
        task = "Classify the user's input. Reply with its label and nothing else."
        if self.labels:
            task += f" Choose from this list: {json.dumps(self.labels, ensure_ascii=False)}"
        return {"messages": [{"role": "system", "content": task}, *messages]}

    def whole(self, reply: Json) -> Json:
        super().whole(reply)
        said = self.replies[0]
        labels = [] if said.fault else [{"label": said.text.strip(), "probability": None}]
        self._cfr["warnings"] += [f"There is no label: {said.fault}."] if said.fault else []
        return {"id": self._identity, "labels": labels, "cfr": self._cfr}


class _Content(BaseModel):
    type: str
    text: str = ""
    refusal: str = ""


class _Item(BaseModel):
    type: str
    content: list[_Content] | None = None
    name: str = ""
    arguments: Any = ""
    call_id: str | None = None


class _Usage(BaseModel):
    input_tokens: int = 0
    output_tokens: int = 0


class _Response(BaseModel):
    id: str
    status: str = "completed"
    output: list[_Item]
    usage: _Usage | None = None

    def reply(self) -> Reply:
        messages = (item for item in self.output if item.type == "message")
        parts = [part for message in messages for part in message.content or ()]
        calls = (item for item in self.output if item.type == "function_call")
        usage = self.usage or _Usage()
        return Reply(
            "".join(part.text for part in parts),
            tuple(ToolCall(call.name, str(call.arguments), call.call_id or "") for call in calls),
            "".join(part.refusal for part in parts),
            {"completed": "stop", "incomplete": "length", "failed": "error"}.get(self.status),
            usage.input_tokens,
            usage.output_tokens,
        )


class ResponseRelay(Relay):
    """The id ends with the teacher's own, so that `previous_response_id` can name that one."""

    PATH = "/responses"
    END = ""
    _next_number = 0

    def request(self) -> Json:
        body = self._envelope.others
        if isinstance(previous := body.get("previous_response_id"), str):
            body["previous_response_id"] = previous.partition(ID_SEPARATOR)[2] or previous
        return body

    def whole(self, reply: Json) -> Json:
        try:
            response = _Response.model_validate(reply)
        except ValidationError:
            raise TeacherError("The teacher's reply is not a response in OpenAI's form.") from None
        self.replies[0] = response.reply()
        return reply | self._own_fields() | {"id": self._identity + ID_SEPARATOR + response.id}

    def event(self, event: Json) -> str:
        kind = " ".join(str(event.get("type")).split())
        if "response" in event:
            event["response"] = self.whole(event["response"])
        elif kind == "response.output_text.delta":
            self.replies[0].text += str(event.get("delta", ""))
        self.has_ended = kind in ("response.completed", "response.incomplete", "response.failed")
        self._next_number += 1
        return f"event: {kind}\ndata: {json.dumps(event)}\n\n"

    def failure(self, error: ApiError) -> str:
        fields = {"type": "error", "sequence_number": self._next_number, "param": None}
        fields |= {"code": error.code, "message": error.message}
        return f"event: error\ndata: {json.dumps(fields | error.body())}\n\n"
