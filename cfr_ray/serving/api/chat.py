"""`/v1/chat/completions`."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import ClassVar

from pydantic import Field

from cfr_ray.serving.api import replies
from cfr_ray.serving.api.messages import Messages, left_out, to_sample
from cfr_ray.serving.api.options import MAX_ANSWERS, Options, settle_conflicts
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.api.tools import ToolOptions
from cfr_ray.serving.protocol import Question, Update


class ChatBody(Options, ToolOptions):
    ID_PREFIX: ClassVar[str] = "chatcmpl-"
    messages: Messages
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1, le=MAX_ANSWERS)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)

    def question(self) -> Question:
        rivals = self.top_logprobs or (0 if self.logprobs else None)
        sampling = self.sampling(self.max_completion_tokens or self.max_tokens, rivals)
        sample, sampling = self.with_tools(to_sample(self.messages), sampling)
        sampling, warnings = settle_conflicts(sampling)
        warnings += left_out(self.messages) + self.tool_warnings()
        return Question(
            (sample,),
            self.model,
            sampling,
            self.n or 1,
            warnings=tuple(warnings),
            user=self.caller,
            force=bool(self.force),
            min_confidence=self.min_confidence,
        )

    def reply(self, identity: str, updates: Sequence[Update]) -> Json:
        choices = []
        for update in updates:
            content = update.text or (None if update.calls or update.refusal else "")
            message = {"role": "assistant", "content": content, "refusal": update.refusal}
            calls = {"tool_calls": _calls(update)} if update.calls else {}
            choices.append(self._choice(update, message=message | calls))
        head = replies.envelope(identity, "chat.completion", self.model)
        return replies.whole(head, choices, updates)

    def events(self, identity: str, updates: replies.Updates) -> AsyncIterator[str]:
        head = replies.envelope(identity, "chat.completion.chunk", self.model)
        return replies.chunks(head, updates, self._deltas, include_usage=self.include_usage)

    def _deltas(self, update: Update, first: bool) -> Iterator[Json]:
        unfinished = {"finish_reason": None}
        # The openai client counts the logprobs of an answer's first chunk twice.
        if first and update.logprobs:
            opening = self._choice(update, delta={"role": "assistant", "content": ""})
            yield opening | unfinished | {"logprobs": None}
            first = False
        delta: Json = {"role": "assistant"} if first else {}
        if first or update.text or update.logprobs:
            delta["content"] = update.text
        if update.calls:
            delta["tool_calls"] = [{"index": at} | call for at, call in enumerate(_calls(update))]
        if update.refusal:
            delta["refusal"] = update.refusal
        if delta:
            yield self._choice(update, delta=delta) | unfinished
        if update.finish_reason:
            yield self._choice(update, delta={}) | {"logprobs": None}

    def _choice(self, update: Update, **content: Json) -> Json:
        logprobs = {"content": replies.token_logprobs(update.logprobs), "refusal": None}
        called = update.calls and update.finish_reason == "stop"
        return {
            "index": update.index,
            **content,
            "logprobs": logprobs if self.logprobs or self.top_logprobs else None,
            "finish_reason": "tool_calls" if called else update.finish_reason,
        }


def _calls(update: Update) -> list[Json]:
    return [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in update.calls
    ]
