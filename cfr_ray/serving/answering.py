"""Answering a request from the replicas, and logging the answer."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.background import BackgroundTask

from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.api.chat import ChatBody
from cfr_ray.serving.api.classify import ClassifyBody
from cfr_ray.serving.api.completions import CompletionBody
from cfr_ray.serving.api.replies import Updates
from cfr_ray.serving.api.responses import ResponseBody
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.protocol import ApiError, Question, Update
from cfr_ray.serving.request_log import Exchange, RequestLog

Asking = ChatBody | CompletionBody | ResponseBody | ClassifyBody
Result = TypeVar("Result")


class Answering:
    def __init__(self, dispatcher: Dispatcher, log: RequestLog | None) -> None:
        self._dispatcher, self._log = dispatcher, log

    async def answer(self, body: Asking, exchange: Exchange) -> Response:
        """Return the reply. A stream is returned once its first update has come."""
        if isinstance(body, ClassifyBody) or not body.stream:
            return self.finished(body, exchange, await self._dispatcher.whole(exchange.question))
        updates = self._dispatcher.stream(exchange.question)
        first = await anext(updates)  # Up to here, a refusal can still have its own status.
        identity = self.new_id(body.ID_PREFIX, exchange, first[0])
        ended = partial(self.keep, exchange, identity) if self._log else None
        return event_stream(body.events(identity, _joined(first, updates, ended)), updates)

    def finished(self, body: Asking, exchange: Exchange, updates: list[Update]) -> Response:
        """Log answers that are whole already, and return them in the form that was asked for."""
        identity = self.new_id(body.ID_PREFIX, exchange, updates[0])
        self.keep(exchange, identity, updates)
        if isinstance(body, ClassifyBody):
            return JSONResponse(body.reply(identity, updates[0]))
        if body.stream:
            return event_stream(body.events(identity, _at_once(updates)))
        return JSONResponse(body.reply(identity, updates))

    def new_id(self, prefix: str, exchange: Exchange, first: Update) -> str:
        if self._log is None:
            return prefix + secrets.token_hex(16)
        return self._log.new_id(prefix, exchange.question, first, exchange.caller)

    def keep(self, exchange: Exchange, identity: str, sent: Sequence[Update]) -> None:
        if self._log:
            self._log.keep(replace(exchange, id=identity, updates=sent))


def asked_by(caller: Caller, question: Question) -> Question:
    """Return the question, held to the caller's domains and to their part of the caches."""
    samples = tuple(replace(each, cache_salt=caller.cache_salt) for each in question.samples)
    return replace(question, samples=samples, key_name=caller.name, domains=caller.domains)


def event_stream(events: AsyncIterator[str], *sources: AsyncGenerator[Any, None]) -> Response:
    """Return server-sent events. Their `sources` are closed even if the client leaves."""

    async def close() -> None:
        for source in sources:
            await source.aclose()

    return StreamingResponse(
        events,
        media_type="text/event-stream",
        headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
        background=BackgroundTask(close),
    )


async def while_connected(request: Request, work: Awaitable[Result]) -> Result:
    """Cancel the work if the client leaves, which is all that can follow its body."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            leaving.exception()  # Serve's proxy may tell of it by one.
            raise ApiError(499, "client_left", "The connection closed.")
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _at_once(updates: list[Update]) -> Updates:
    yield updates


async def _joined(
    first: list[Update], rest: Updates, ended: Callable[[Sequence[Update]], None] | None
) -> Updates:
    """`ended` gets all that was sent, also if the stream fails or its client leaves."""
    sent = [*first]
    try:
        yield first
        async for updates in rest:
            sent += updates if ended else ()
            yield updates
    finally:
        if ended:
            ended(sent)
