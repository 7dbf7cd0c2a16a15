"""A replica's updates in OpenAI's shapes."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from cfr_ray.serving.protocol import ApiError, Update


def _envelope(kind: str, model: str) -> dict[str, Any]:
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


def _usage(update: Update) -> dict[str, int]:
    return {
        "prompt_tokens": update.prompt_tokens,
        "completion_tokens": update.completion_tokens,
        "total_tokens": update.prompt_tokens + update.completion_tokens,
    }


def _choice(finish_reason: str | None, **content: Any) -> list[dict[str, Any]]:
    return [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]


def completion(update: Update, model: str) -> dict[str, Any]:
    message = {"role": "assistant", "content": update.text, "refusal": None}
    return _envelope("chat.completion", model) | {
        "choices": _choice(update.finish_reason, message=message),
        "usage": _usage(update),
        "cfr": update.cfr,
    }


def classification(update: Update, top_k: int) -> dict[str, Any]:
    ranked = sorted((update.probabilities or {}).items(), key=lambda item: -item[1])
    labels = [{"label": label, "probability": share} for label, share in ranked[:top_k]]
    return {"labels": labels, "cfr": update.cfr}


async def events(
    first: Update, rest: AsyncIterator[Update], model: str, *, include_usage: bool
) -> AsyncIterator[str]:
    """Server-sent events. The first and the finishing chunk carry `cfr`."""
    head = _envelope("chat.completion.chunk", model) | ({"usage": None} if include_usage else {})

    def event(**fields: Any) -> str:
        return f"data: {json.dumps(head | fields)}\n\n"

    update = first
    delta = {"role": "assistant", "content": update.text}
    yield event(choices=_choice(None, delta=delta), cfr=update.cfr)
    try:
        async for update in rest:
            if update.text:
                yield event(choices=_choice(None, delta={"content": update.text}))
    except ApiError as error:
        yield f"data: {json.dumps(error.body())}\n\n"
        return
    ending = event(choices=_choice(update.finish_reason, delta={}), cfr=update.cfr)
    usage = event(choices=[], usage=_usage(update)) if include_usage else ""
    yield f"{ending}{usage}data: [DONE]\n\n"
