"""The Responses API's reply, whole or as its sequence of events."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from cfr_ray.data.call_text import json_object
from cfr_ray.data.sample import ToolCall
from cfr_ray.serving.api import replies
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.protocol import ApiError, Update

_Event = tuple[str, Json]


class ResponseOutput:
    def __init__(self, identity: str, echo: Json) -> None:
        self._response: Json = {
            "id": identity,
            "object": "response",
            "created_at": int(time.time()),
            **echo,
            "store": False,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self._message: Json | None = None
        """The message, once it has begun. It is the first item."""

    def whole(self, update: Update) -> Json:
        for _ in self._take(update):
            pass
        return self._response

    async def events(self, updates: replies.Updates) -> AsyncIterator[str]:
        numbers = count()

        def spelled(kind: str, fields: Json) -> str:
            data = {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}
            return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"

        try:
            async for (update,) in updates:
                yield "".join(spelled(*event) for event in self._take(update))
        except ApiError as error:
            code = "server_error" if error.status >= 500 else "invalid_prompt"
            self._response.update(status="failed", error={"code": code, "message": error.message})
            yield spelled("failed", {"response": self._response})

    def _take(self, update: Update) -> Iterator[_Event]:
        """Add an update to the response. Each event is valid until the next is asked for."""
        is_first, self._response["cfr"] = "cfr" not in self._response, update.cfr
        for kind in ("created", "in_progress") if is_first else ():
            yield kind, {"response": self._response}
        is_empty = update.finish_reason and not (self._message or update.calls)
        if update.text or update.refusal or is_empty or (update.logprobs and self._message):
            yield from self._add_text(update)
        if update.finish_reason is None:
            return
        status = "incomplete" if update.finish_reason == "length" else "completed"
        yield from self._end_message(status)
        for call in update.calls:
            is_cut = status == "incomplete" and json_object(call.arguments) is None
            yield from self._add_call(call, "incomplete" if is_cut else "completed")
        cut = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self._response.update(status=status, incomplete_details=cut, usage=_usage(update))
        yield status, {"response": self._response}

    def _add_text(self, update: Update) -> Iterator[_Event]:
        if self._message is None:
            self._message = {"id": _identity("msg"), "type": "message", "role": "assistant"}
            yield self._begin(self._message, content=[])
            part: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            part = {"type": "refusal", "refusal": ""} if update.refusal else part
            self._message["content"].append(part)
            yield "content_part.added", self._in_message(part=part)
        part, logprobs = self._message["content"][0], replies.token_logprobs(update.logprobs)
        if update.refusal:
            part["refusal"] = update.refusal
            yield "refusal.delta", self._in_message(delta=update.refusal)
        else:
            part["text"] += update.text
            part["logprobs"] += logprobs
            yield "output_text.delta", self._in_message(delta=update.text, logprobs=logprobs)

    def _end_message(self, status: str) -> Iterator[_Event]:
        if self._message:
            (part,) = self._message["content"]
            fields = {key: part[key] for key in ("text", "logprobs", "refusal") if key in part}
            yield f"{part['type']}.done", self._in_message(**fields)
            yield "content_part.done", self._in_message(part=part)
            self._message["status"] = status
            yield "output_item.done", {"output_index": 0, "item": self._message}

    def _add_call(self, call: ToolCall, status: str) -> Iterator[_Event]:
        item = {"id": _identity("fc"), "type": "function_call", "call_id": call.id}
        index = len(self._response["output"])
        yield self._begin(item, name=call.name, arguments="")
        place = {"item_id": item["id"], "output_index": index}
        yield "function_call_arguments.delta", {**place, "delta": call.arguments}
        item.update(arguments=call.arguments, status=status)
        yield (
            "function_call_arguments.done",
            {**place, "name": call.name, "arguments": call.arguments},
        )
        yield "output_item.done", {"output_index": index, "item": item}

    def _begin(self, item: Json, **fields: Any) -> _Event:
        item.update(fields, status="in_progress")
        self._response["output"].append(item)
        return "output_item.added", {
            "output_index": len(self._response["output"]) - 1,
            "item": item,
        }

    def _in_message(self, **fields: Any) -> Json:
        assert self._message is not None
        return {"item_id": self._message["id"], "output_index": 0, "content_index": 0, **fields}


def _identity(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def _usage(update: Update) -> Json:
    return {
        "input_tokens": update.prompt_tokens,
        "input_tokens_details": {"cached_tokens": update.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": update.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": update.prompt_tokens + update.completion_tokens,
    }
