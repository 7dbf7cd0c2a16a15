"""A turn as one of OpenAI's `messages`."""

from collections.abc import Iterator
from typing import Any

from cfr_ray.data.sample import Turn

Json = dict[str, Any]


def message_of(turn: Turn, urls: Iterator[str]) -> Json:
    """Each of its images takes the next of `urls`."""
    message: Json = {"role": turn.role, "content": turn.text}
    if None in turn.parts:
        message["content"] = [
            {"type": "image_url", "image_url": {"url": next(urls)}}
            if part is None
            else {"type": "text", "text": part}
            for part in turn.parts
        ]
    if turn.calls:
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in turn.calls
        ]
    return message | ({"tool_call_id": turn.call_id} if turn.call_id else {})
