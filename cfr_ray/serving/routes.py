"""The HTTP routes."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.background import BackgroundTask
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cfr_ray.config.settings import Settings
from cfr_ray.inference.expert_set import AUTO, BASE
from cfr_ray.registry.home import Home
from cfr_ray.serving import guards, playground
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.access.stored_keys import StoredKeys
from cfr_ray.serving.api.body import Body, parse
from cfr_ray.serving.api.chat import ChatBody
from cfr_ray.serving.api.classify import ClassifyBody
from cfr_ray.serving.api.completions import CompletionBody
from cfr_ray.serving.api.feedback import FeedbackBody
from cfr_ray.serving.api.replies import Generating, Updates
from cfr_ray.serving.api.responses import ResponseBody
from cfr_ray.serving.cross_site import Sites
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.inbox_routes import inbox_routes
from cfr_ray.serving.metrics import Metrics
from cfr_ray.serving.protocol import ApiError, Question, ReplicaState, Update, no_release
from cfr_ray.serving.request_log import Exchange, RequestLog, require_log
from cfr_ray.serving.uploads import Uploads


def http_app(
    dispatcher: Dispatcher,
    settings: Settings,
    key_digest: bytes | None,
    prefix: str = "/",
    log: RequestLog | None = None,
    home: Home | None = None,
    agent: str | None = None,
) -> FastAPI:
    """Behind Serve's proxy, give no `prefix`: the proxy passes it with each request.

    The `agent` in the `home` has the stored keys, and the release that the inbox reads.
    """
    stored = StoredKeys(home, agent) if home and agent and not home.is_export else None
    gate = Gate(key_digest, stored, dispatcher.metrics, allow_no_key=settings.serve.allow_no_key)
    app = FastAPI(openapi_url=None)
    if prefix != "/":
        app.add_middleware(_under, prefix)
    sites = Sites(settings.serve.hosts, settings.serve.origins)
    if sites.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sites.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    app.add_middleware(_refusing_other_sites, sites, gate, dispatcher.metrics)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return _error_response(error, dispatcher.metrics)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return await refuse(request, ApiError(error.status_code, "no_such_route", error.detail))

    @app.get("")
    async def to_the_page(request: Request) -> Response:
        """The page's links are relative, so they need the slash after a prefix.

        The redirect is relative too, since this server does not know of any TLS in front of it.
        """
        return RedirectResponse(f"./{quote(request.scope['path'].rpartition('/')[2])}/")

    @app.get("/health")
    async def health() -> Response:
        states = await dispatcher.recent_states()
        problems = {problem for state in states for problem in state.problems}
        problems.update(log.writer.problems if log else ())
        releases = [state.release for state in states if state.release]
        body = {
            "status": "unavailable" if not releases else "degraded" if problems else "ok",
            "release": min(releases, default=None),
            "replicas": len(states),
            "method": settings.method,
            "problems": sorted(problems),
            "canary": max((state.canary for state in states if state.canary), default=None),
            "log": log is not None,
        }
        return JSONResponse(body, 200 if releases else 503)

    api = _api(dispatcher, Uploads(settings.serve.body_seconds), log, gate)
    app.include_router(api)
    app.include_router(inbox_routes(log, home, key_digest))
    app.include_router(playground.router)
    return app


def _error_response(error: ApiError, metrics: Metrics) -> Response:
    metrics.errors.labels(error.status).inc()
    headers = {"Retry-After": str(error.retry_seconds)} if error.status in (429, 503) else {}
    # Otherwise the connection would go on waiting for the rest of the body.
    headers |= {"Connection": "close"} if error.status == 408 else {}
    return JSONResponse(error.body(), error.status, headers)


def _refusing_other_sites(app: ASGIApp, sites: Sites, gate: Gate, metrics: Metrics) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        error = sites.refusal(Headers(scope=scope)) if scope["type"] == "http" else None
        if error and await gate.needs_key():
            error = None
        await (_error_response(error, metrics) if error else app)(scope, receive, send)

    return guarded


def _under(app: ASGIApp, prefix: str) -> ASGIApp:
    """Mark each request as Serve's proxy does."""
    return lambda scope, receive, send: app({**scope, "root_path": prefix}, receive, send)


def _api(dispatcher: Dispatcher, uploads: Uploads, log: RequestLog | None, gate: Gate) -> APIRouter:
    api = APIRouter()

    async def body_of(request: Request, kind: type[Body]) -> Body:
        await gate.admit(request, "ask")
        dispatcher.check_room()
        return parse(kind, await uploads.read(request))

    def new_id(prefix: str, question: Question, first: Update) -> str:
        return log.new_id(prefix, question, first) if log else prefix + secrets.token_hex(16)

    def keep(request: Request, identity: str, question: Question, sent: Sequence[Update]) -> None:
        if log:
            key = guards.sent_key(request) if hasattr(request.state, "key_name") else None
            log.keep(Exchange(identity, request.scope["route"].path, question, sent, key))

    async def generate(request: Request, body: Generating) -> Response:
        question = body.question()
        if not body.stream:
            whole = await _while_connected(request, dispatcher.whole(question))
            keep(request, identity := new_id(body.ID_PREFIX, question, whole[0]), question, whole)
            return JSONResponse(body.reply(identity, whole))
        updates = dispatcher.stream(question)
        # Up to here, a refusal can still have its own status.
        first = await _while_connected(request, anext(updates))
        identity = new_id(body.ID_PREFIX, question, first[0])
        ended = partial(keep, request, identity, question) if log else None
        return StreamingResponse(
            body.events(identity, _joined(first, updates, ended)),
            media_type="text/event-stream",
            headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"},
            background=BackgroundTask(_close, updates),
        )

    async def ready_states() -> list[ReplicaState]:
        if not (states := await dispatcher.recent_states()):
            raise ApiError(503, "no_replica", "No replica is ready. Try again.")
        if not (readout := [state for state in states if state.release]):
            raise no_release(states[0].problems)
        return readout

    async def model_list() -> list[dict[str, Any]]:
        oldest = min(await ready_states(), key=lambda state: state.release or 0)
        names = [AUTO, *[BASE] * oldest.has_base, *oldest.experts]
        models: list[dict[str, Any]] = [{"id": name} for name in names]
        models += [{"id": name, "merged_into": into} for name, into in oldest.merged_into.items()]
        return [each | {"object": "model", "created": 0, "owned_by": "cfr-ray"} for each in models]

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, await body_of(request, ChatBody))

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, await body_of(request, CompletionBody))

    @api.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await generate(request, await body_of(request, ResponseBody))

    @api.post("/v1/route")
    async def route(request: Request) -> Response:
        question = replace((await body_of(request, ChatBody)).question(), route_only=True, n=1)
        return JSONResponse((await dispatcher.whole(question))[0].cfr)

    @api.post("/v1/classify")
    async def classify(request: Request) -> Response:
        body = await body_of(request, ClassifyBody)
        whole = await dispatcher.whole(question := body.question())
        keep(request, identity := new_id(body.ID_PREFIX, question, whole[0]), question, whole)
        return JSONResponse(body.reply(identity, whole[0]))

    @api.post("/v1/feedback")
    async def feedback(request: Request) -> Response:
        caller = await gate.admit(request, "feedback", is_public=True)
        content, kept = await uploads.read(request), require_log(log)
        body = parse(FeedbackBody, content)
        reply, states = kept.reply_of(body.id), await ready_states() if body.expert else []
        experts = {name for state in states for name in state.names}
        said = body.feedback(kept.agent, reply, experts)
        await kept.keep_feedback(said, guards.sent_key(request) if caller.name else None)
        dispatcher.metrics.judged(reply.release, said)
        return JSONResponse({"id": body.id, "object": "feedback", "release": reply.release})

    @api.get("/v1/models")
    async def models(request: Request) -> Response:
        await gate.admit(request, "ask")
        return JSONResponse({"object": "list", "data": await model_list()})

    @api.get("/v1/models/{name}")
    async def model(request: Request, name: str) -> Response:
        await gate.admit(request, "ask")
        for each in await model_list():
            if each["id"] == name:
                return JSONResponse(each)
        raise ApiError(404, "model_not_found", f"No expert is named {name!r:.120}.", "model")

    @api.get("/metrics")
    async def metrics(request: Request) -> Response:
        await gate.admit(request, "admin", is_public=True)
        states = await dispatcher.states()
        text = dispatcher.metrics.render(states, log.writer.dropped if log else None)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return api


async def _while_connected(request: Request, work: Awaitable[list[Update]]) -> list[Update]:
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


async def _close(updates: AsyncGenerator[Any, None]) -> None:
    await updates.aclose()
