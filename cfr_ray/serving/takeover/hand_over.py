"""Sending one request to the teacher, and passing its reply on."""

import json
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

from fastapi.responses import Response

from cfr_ray.errors import TeacherError
from cfr_ray.serving.answering import event_stream
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.takeover.link import TeacherLink
from cfr_ray.serving.takeover.relays import Relay
from cfr_ray.teacher.replies import Reply

Ended = Callable[[Mapping[int, Reply]], None]


async def hand_over(link: TeacherLink, relay: Relay, ended: Ended, *, stream: bool) -> Response:
    """Return the teacher's reply, or raise TeacherError while the caller has been sent nothing.

    `ended` gets what the teacher said before the caller sees the end, also of a broken stream.
    """
    if not stream:
        shown = relay.whole(await link.complete(relay.request(), relay.PATH))
        ended(relay.replies)
        return Response(json.dumps(shown), media_type="application/json")
    events = link.stream(relay.request(), relay.PATH)
    try:
        first = relay.event(await anext(events))
    except TeacherError:
        await events.aclose()
        raise
    passed = _passed_on(link, relay, first, events, ended)
    return event_stream(passed, passed, events)


async def _passed_on(
    link: TeacherLink, relay: Relay, first: str, events: AsyncGenerator[Json, None], ended: Ended
) -> AsyncGenerator[str, None]:
    last = relay.END
    try:
        async with aclosing(events):
            yield first
            async for event in events:
                text = relay.event(event)
                if relay.has_ended:
                    last = text
                    break
                if text:
                    yield text
        if not relay.is_whole:
            raise TeacherError("The teacher's stream ended before its answer did.")
    except TeacherError as error:
        link.failed(error)
        last = relay.failure(ApiError(502, error.code, str(error)))
    finally:
        ended(relay.replies)
    yield last
