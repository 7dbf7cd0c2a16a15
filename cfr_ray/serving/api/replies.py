"""What the routes' replies share."""

import json
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any

from cfr_ray.inference.runner import Logprob
from cfr_ray.serving.protocol import ApiError, Update

Json = dict[str, Any]
Updates = AsyncIterator[Sequence[Update]]


def envelope(identity: str, kind: str, model: str) -> Json:
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model}


def usage(finished: Sequence[Update]) -> Json:
    prompt = sum(update.prompt_tokens for update in finished)
    completion = sum(update.completion_tokens for update in finished)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in finished)},
    }


def whole(head: Json, choices: list[Json], updates: Sequence[Update]) -> Json:
    """`cfr` is the first answer's. Where there are several, each has its own too."""
    if len(choices) > 1:
        choices = [
            each | {"cfr": update.cfr} for each, update in zip(choices, updates, strict=True)
        ]
    return head | {"choices": choices, "usage": usage(updates), "cfr": updates[0].cfr}


def spelled(entry: Logprob) -> str:
    return entry.token.decode(errors="backslashreplace")


def token_logprobs(entries: Iterable[Logprob]) -> list[Json]:
    def fields(entry: Logprob) -> Json:
        return {"token": spelled(entry), "logprob": entry.logprob, "bytes": list(entry.token)}

    return [fields(entry) | {"top_logprobs": [*map(fields, entry.top)]} for entry in entries]


async def chunks(
    head: Json,
    updates: Updates,
    choices: Callable[[Update, bool], Iterable[Json]],
    *,
    include_usage: bool,
) -> AsyncIterator[str]:
    """`choices` is told whether an update is its answer's first. That and the last carry `cfr`."""
    head = head | ({"usage": None} if include_usage else {})
    begun, finished = set[int](), list[Update]()

    def event(**fields: Any) -> str:
        return f"data: {json.dumps(head | fields)}\n\n"

    try:
        async for batch in updates:
            events = []
            for update in batch:
                first = update.index not in begun
                cfr = {"cfr": update.cfr} if first or update.finish_reason else {}
                events += [event(choices=[choice], **cfr) for choice in choices(update, first)]
                begun.add(update.index)
                finished += [update] if update.finish_reason else []
            yield "".join(events)
    except ApiError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
        return
    yield f"{event(choices=[], usage=usage(finished)) if include_usage else ''}data: [DONE]\n\n"
