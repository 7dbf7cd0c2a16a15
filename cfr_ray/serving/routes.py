"""The HTTP routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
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
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.access.stored_keys import StoredKeys
from cfr_ray.serving.api.body import parse
from cfr_ray.serving.api.chat import ChatBody
from cfr_ray.serving.api.classify import ClassifyBody
from cfr_ray.serving.api.completions import CompletionBody
from cfr_ray.serving.api.feedback import FeedbackBody
from cfr_ray.serving.api.replies import Generating, Updates
from cfr_ray.serving.api.responses import ResponseBody
from cfr_ray.serving.cross_site import Sites
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.inbox_routes import inbox_routes
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.learning.routes import learning_routes
from cfr_ray.serving.metrics import Metrics
from cfr_ray.serving.protocol import ApiError, Question, ReplicaState, Update, no_release
from cfr_ray.serving.request_log import Exchange, RequestLog, require_log
from cfr_ray.serving.uploads import Uploads

Asking = TypeVar("Asking", ChatBody, CompletionBody, ResponseBody, ClassifyBody)


def http_app(
    dispatcher: Dispatcher,
    settings: Settings,
    key_digest: bytes | None,
    prefix: str = "/",
    log: RequestLog | None = None,
    home: Home | None = None,
    agent: str | None = None,
    jobs: JobQueue | None = None,
) -> FastAPI:
    """Behind Serve's proxy, give no `prefix`: the proxy passes it with each request.

    The `agent` in the `home` has the stored keys, and the release that the inbox reads.
    """
    stored = StoredKeys(home, agent) if home and agent and not home.is_export else None
    gate = Gate(key_digest, stored, dispatcher.metrics, allow_no_key=settings.serve.allow_no_key)
    app = FastAPI(openapi_url=None)
    app.state.gate = gate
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
    async def refuse(request: Request, error: ApiError) -> Response:
        if name := getattr(request.state, "key_name", None):
            dispatcher.metrics.key_errors.labels(name, error.status).inc()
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
        problems.update(log.writer.problems if log else (), gate.problems)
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

    uploads = Uploads(settings.serve.body_seconds)
    app.include_router(_api(dispatcher, uploads, log, gate))
    app.include_router(learning_routes(gate, jobs, log, uploads))
    app.include_router(inbox_routes(log, home, gate))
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

    async def asked(request: Request, kind: type[Asking]) -> tuple[Asking, Exchange]:
        """Return the body, and the exchange that it begins, which has no reply yet."""
        caller, arrived = await gate.admit(request, "ask"), time.time()
        dispatcher.check_room()
        body = parse(kind, await uploads.read(request))
        question, path = _asked_by(caller, body.question()), request.scope["route"].path
        key = _key_of(caller, request)
        return body, Exchange("", path, question, (), key, caller, arrived, gate.user_secret)

    def new_id(prefix: str, exchange: Exchange, first: Update) -> str:
        if log is None:
            return prefix + secrets.token_hex(16)
        return log.new_id(prefix, exchange.question, first, exchange.caller)

    def keep(exchange: Exchange, identity: str, sent: Sequence[Update]) -> None:
        if log:
            log.keep(replace(exchange, id=identity, updates=sent))

    async def generate(request: Request, body: Generating, exchange: Exchange) -> Response:
        if not body.stream:
            whole = await _while_connected(request, dispatcher.whole(exchange.question))
            keep(exchange, identity := new_id(body.ID_PREFIX, exchange, whole[0]), whole)
            return JSONResponse(body.reply(identity, whole))
        updates = dispatcher.stream(exchange.question)
        # Up to here, a refusal can still have its own status.
        first = await _while_connected(request, anext(updates))
        identity = new_id(body.ID_PREFIX, exchange, first[0])
        ended = partial(keep, exchange, identity) if log else None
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

    async def model_list(request: Request) -> list[dict[str, Any]]:
        caller = await gate.admit(request, "ask")
        return _models(min(await ready_states(), key=lambda state: state.release or 0), caller)

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, *await asked(request, ChatBody))

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, *await asked(request, CompletionBody))

    @api.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await generate(request, *await asked(request, ResponseBody))

    @api.post("/v1/route")
    async def route(request: Request) -> Response:
        _, exchange = await asked(request, ChatBody)
        question = replace(exchange.question, route_only=True, n=1)
        return JSONResponse((await dispatcher.whole(question))[0].cfr)

    @api.post("/v1/classify")
    async def classify(request: Request) -> Response:
        body, exchange = await asked(request, ClassifyBody)
        whole = await dispatcher.whole(exchange.question)
        keep(exchange, identity := new_id(body.ID_PREFIX, exchange, whole[0]), whole)
        return JSONResponse(body.reply(identity, whole[0]))

    @api.post("/v1/feedback")
    async def feedback(request: Request) -> Response:
        caller = await gate.admit(request, "feedback", is_public=True)
        content, kept = await uploads.read(request), require_log(log)
        body = parse(FeedbackBody, content)
        reply, states = kept.reply_of(body.id), await ready_states() if body.expert else []
        await kept.require_seen(caller, body.id, body.index or 0)
        experts = {name for state in states for name in state.names(caller.reaches)}
        said = body.feedback(kept.agent, reply, experts).model_copy(update={"key": caller.name})
        await kept.keep_feedback(said, _key_of(caller, request))
        dispatcher.metrics.judged(reply.release, said)
        return JSONResponse({"id": body.id, "object": "feedback", "release": reply.release})

    @api.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": await model_list(request)})

    @api.get("/v1/models/{name}")
    async def model(request: Request, name: str) -> Response:
        for each in await model_list(request):
            if each["id"] == name:
                return JSONResponse(each)
        raise ApiError(404, "model_not_found", f"No expert is named {name!r:.120}.", "model")

    @api.get("/metrics")
    async def metrics(request: Request) -> Response:
        caller = await gate.admit(request, "admin", is_public=True)
        if caller.name and caller.domains is not None:
            text = dispatcher.metrics.render_for(caller.name)
        else:
            states = await dispatcher.states()
            text = dispatcher.metrics.render(states, log.writer.dropped if log else None)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return api


def _asked_by(caller: Caller, question: Question) -> Question:
    """Return the question, held to the caller's domains and to their part of the caches."""
    samples = tuple(replace(each, cache_salt=caller.cache_salt) for each in question.samples)
    return replace(question, samples=samples, key_name=caller.name, domains=caller.domains)


def _key_of(caller: Caller, request: Request) -> str | None:
    """On a server with no keys, whatever a client sends as its key is no secret."""
    return guards.sent_key(request) if caller.name else None


def _models(state: ReplicaState, caller: Caller) -> list[dict[str, Any]]:
    def takes(domain: str) -> list[str]:
        if not state.has_base:
            return ["image"]
        return ["image", "text"] if domain in state.need_images else ["text"]

    models: list[dict[str, Any]] = [{"id": name} for name in (AUTO, *[BASE] * state.has_base)]
    models += [{"id": name, "takes": takes(name)} for name in state.experts if caller.reaches(name)]
    models += [
        {"id": name, "merged_into": into}
        for name, into in state.merged_into.items()
        if caller.reaches(name) and caller.reaches(into)
    ]
    return [each | {"object": "model", "created": 0, "owned_by": "cfr-ray"} for each in models]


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
