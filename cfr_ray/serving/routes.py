"""The HTTP application: its routes, its errors, and who may reach it from a browser."""

from typing import TYPE_CHECKING
from urllib.parse import quote

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from cfr_ray.config.settings import Settings
from cfr_ray.registry.home import Home
from cfr_ray.serving import playground
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.access.stored_keys import StoredKeys
from cfr_ray.serving.api_routes import api_routes
from cfr_ray.serving.cross_site import Sites
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.figures.routes import figure_routes
from cfr_ray.serving.inbox_routes import inbox_routes
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.learning.routes import learning_routes
from cfr_ray.serving.lessons.learner import Learner
from cfr_ray.serving.metrics import Metrics
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.request_log import RequestLog
from cfr_ray.serving.uploads import Uploads

if TYPE_CHECKING:
    from cfr_ray.serving.takeover.service import Takeover


def http_app(
    dispatcher: Dispatcher,
    settings: Settings,
    key_digest: bytes | None,
    prefix: str = "/",
    log: RequestLog | None = None,
    home: Home | None = None,
    agent: str | None = None,
    jobs: JobQueue | None = None,
    takeover: "Takeover | None" = None,
    learner: Learner | None = None,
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
        problems.update(takeover.problems if takeover else (), learner.problems if learner else ())
        releases = [state.release for state in states if state.release]
        body = {
            "status": "unavailable" if not releases else "degraded" if problems else "ok",
            "release": min(releases, default=None),
            "replicas": len(states),
            "method": settings.method,
            "problems": sorted(problems),
            "canary": max((state.canary for state in states if state.canary), default=None),
            "log": log is not None,
            "teacher": takeover is not None,
        }
        return JSONResponse(body, 200 if releases else 503)

    uploads = Uploads(settings.serve.body_seconds)
    app.include_router(api_routes(dispatcher, uploads, log, gate, takeover))
    history = takeover.history if takeover else None
    app.include_router(figure_routes(gate, history, settings.teacher.agreement))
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
