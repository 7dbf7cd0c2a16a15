"""`/v1/responses`, without stored state."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from cfr_ray.serving.api import replies
from cfr_ray.serving.api.body import Fields, invalid, unsupported
from cfr_ray.serving.api.messages import (
    MAX_MESSAGES,
    Call,
    CalledFunction,
    File,
    ImagePart,
    Message,
    TextPart,
    left_out,
    to_sample,
)
from cfr_ray.serving.api.options import Options, ResponseFormat, settle_conflicts
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.api.response_output import ResponseOutput
from cfr_ray.serving.api.tools import ToolOptions
from cfr_ray.serving.protocol import Question, Update

_LOGPROBS = "message.output_text.logprobs"
_Included = Literal[
    "message.output_text.logprobs",
    # The others belong to items that no response of this server has.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
]
_REASONING_LEFT_OUT = "The input's reasoning items were left out. The model reads only the turns."


class _Part(File):
    type: Literal["input_text", "output_text", "text", "refusal", "input_image", "input_file"]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    detail: str | None = None

    def as_in_chat(self) -> TextPart | ImagePart:
        if self.type == "input_file":
            return self.as_image()
        if self.type == "input_image":
            return ImagePart.of(self.image_url or "", self.detail)
        return TextPart(type="text", text=self.text or self.refusal)


_Content = str | Annotated[list[_Part], Field(max_length=MAX_MESSAGES, fail_fast=True)]


class _MessageItem(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _CallItem(CalledFunction):
    call_id: str


class _ResultItem(Fields):
    call_id: str
    output: _Content


class _ReasoningItem(Fields):
    """Another model's reasoning, which clients send back with the rest of a conversation."""


_Item = Annotated[
    Annotated[_MessageItem, Tag("message")]
    | Annotated[_CallItem, Tag("function_call")]
    | Annotated[_ResultItem, Tag("function_call_output")]
    | Annotated[_ReasoningItem, Tag("reasoning")],
    Discriminator(lambda item: str(item.get("type") or "message") if type(item) is dict else None),
]


class _Text(Fields):
    format: ResponseFormat | None = None


class ResponseBody(Options, ToolOptions):
    ID_PREFIX: ClassVar[str] = "resp_"
    input: str | Annotated[list[_Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: _Text | None = None
    include: list[_Included] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    previous_response_id: str | None = None
    conversation: Any = None
    store: bool | None = None

    def question(self) -> Question:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise unsupported(name, "no response is stored. Send the earlier turns in input")
        for name in self.text.unread() if self.text else ():
            raise unsupported(f"text.{name}")
        if self.text and self.text.format:
            if self.response_format:
                raise invalid("text.format", "give it or response_format, and not both")
            self = self.model_copy(update={"response_format": self.text.format})
        rivals = self.top_logprobs or (0 if _LOGPROBS in (self.include or ()) else None)
        messages, sampling = self._messages(), self.sampling(self.max_output_tokens, rivals)
        sample, sampling = self.with_tools(to_sample(messages), sampling)
        sampling, warnings = settle_conflicts(sampling)
        warnings += left_out(messages) + self.tool_warnings()
        if any(isinstance(item, _ReasoningItem) for item in self.input):
            warnings.append(_REASONING_LEFT_OUT)
        if self.store:
            warnings.append("No response is stored.")
        return Question(
            (sample,),
            self.model,
            sampling,
            warnings=tuple(warnings),
            user=self.caller,
            force=bool(self.force),
            min_confidence=self.min_confidence,
        )

    def reply(self, identity: str, updates: Sequence[Update]) -> Json:
        return ResponseOutput(identity, self._echo()).whole(updates[0])

    def events(self, identity: str, updates: replies.Updates) -> AsyncIterator[str]:
        return ResponseOutput(identity, self._echo()).events(updates)

    def _messages(self) -> list[Message]:
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*messages, Message(role="user", content=self.input)]
        for item in self.input:
            if isinstance(item, _MessageItem):
                messages.append(Message(role=item.role, content=_as_in_chat(item.content)))
            elif isinstance(item, _ResultItem):
                content = _as_in_chat(item.output)
                messages.append(Message(role="tool", content=content, tool_call_id=item.call_id))
            elif isinstance(item, _CallItem):  # A reply's calls follow its text as items.
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message(role="assistant"))
                earlier = messages[-1].tool_calls or []
                messages[-1].tool_calls = [*earlier, Call(id=item.call_id, function=item)]
        return messages

    def _echo(self) -> Json:
        """What a response repeats of its request."""
        names = {"instructions", "max_output_tokens", "temperature", "top_p", "text", "tool_choice"}
        names |= {"tools", "parallel_tool_calls", "metadata"}
        given = self.model_dump(include=names, exclude_none=True, by_alias=True)
        usual = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}}
        return {"model": self.model, "text": {"format": {"type": "text"}}, **usual, **given}


def _as_in_chat(content: str | list[_Part]) -> str | list[Any]:
    return content if isinstance(content, str) else [part.as_in_chat() for part in content]
