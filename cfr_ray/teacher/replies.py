"""Reading a teacher's chat completion, whole or streamed."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from cfr_ray.data.call_text import spelled
from cfr_ray.data.sample import ToolCall, Turn
from cfr_ray.errors import DataError, TeacherError


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function = _Function()


class _Part(BaseModel):
    type: str = "text"
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    index: int | None = None
    message: _Message | None = None
    delta: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


@dataclass
class Reply:
    """The first choice of a completion. For a stream, begin with `Reply()` and `add` each event."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    refusal: str = ""
    finish_reason: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @classmethod
    def of(cls, completion: dict[str, Any]) -> "Reply":
        """Read a whole completion. Raises TeacherError if it is not one."""
        if not completion.get("choices"):
            raise TeacherError("The teacher's reply has no choices.")
        reply = cls()
        reply.add(completion)
        reply.finish_reason = reply.finish_reason or "stop"
        return reply

    def add(self, event: dict[str, Any]) -> None:
        """Take in one event of a stream. Raises TeacherError if it is not in OpenAI's form."""
        try:
            completion = _Completion.model_validate(event)
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise TeacherError(f"The teacher's reply is not in OpenAI's form at {place}.") from None
        if completion.usage:
            self.prompt_tokens = completion.usage.prompt_tokens or 0
            self.completion_tokens = completion.usage.completion_tokens or 0
        if choice := next((each for each in completion.choices or () if not each.index), None):
            self.finish_reason = choice.finish_reason or self.finish_reason
            self._add_message(choice.message or choice.delta or _Message(content=choice.text))

    @property
    def turn(self) -> Turn:
        return Turn.of("assistant", [self.text], self.calls)

    @property
    def answer(self) -> str:
        """The text with its tool calls, as rows and the log spell them. Check `fault` first."""
        return spelled(self.turn)

    @property
    def fault(self) -> str | None:
        """Why this reply must not be learned or compared. None if it is a whole answer."""
        if self.refusal or self.finish_reason == "content_filter":
            return "the teacher refused to answer"
        if self.finish_reason in (None, "length", "error"):
            return "the teacher's answer was cut short"
        try:
            return None if self.answer else "the teacher's answer is empty"
        except DataError as error:
            return f"the teacher's answer cannot be used: {error}"

    def _add_message(self, message: _Message) -> None:
        content = message.content or ""
        if not isinstance(content, str):
            content = "".join(part.text for part in content if part.type == "text")
        self.text += content
        self.refusal += message.refusal or ""
        for piece in message.tool_calls or ():
            self._add_call(piece)

    def _add_call(self, piece: _Call) -> None:
        """A piece with an id of its own begins a call, and any other continues one."""
        calls = list(self.calls)
        at = len(calls) - 1 if piece.index is None else piece.index
        is_known = 0 <= at < len(calls) and (not piece.id or piece.id == calls[at].id)
        if not is_known or (piece.index is None and piece.function.name):
            at = len(calls)
            calls.append(ToolCall("", "", piece.id or ""))
        name = calls[at].name or piece.function.name or ""
        arguments = calls[at].arguments + (piece.function.arguments or "")
        calls[at] = ToolCall(name, arguments, calls[at].id)
        self.calls = tuple(calls)
