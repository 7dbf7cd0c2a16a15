"""The routes under `/v1/learning`, which the pages call."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import Field

from cfr_ray.data.sources import check_name
from cfr_ray.errors import CfrError, EndedError, InputError, NotFoundError
from cfr_ray.registry.keys import Scope
from cfr_ray.registry.store import Registry
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.api.body import Fields, invalid, parse
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.records import Job
from cfr_ray.serving.learning import aliases, from_inbox, job_views
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.request_log import RequestLog, require_log
from cfr_ray.serving.uploads import Uploads

logger = logging.getLogger("ray.serve")
Move = Callable[[Registry, int, aliases.Aliases], None]


class _CorrectionsBody(Fields):
    domain: str
    new_answers: bool = False


class _LoggedRequest(Fields):
    id: str
    index: int = 0


class _RequestsBody(Fields):
    domain: str
    requests: list[_LoggedRequest] = Field(min_length=1)


class _MoveBody(Fields):
    """The release to act on, and the aliases as the caller last saw them."""

    release: int
    champion: int | None
    challenger: int | None


def learning_routes(
    gate: Gate, jobs: JobQueue | None, log: RequestLog | None, uploads: Uploads
) -> APIRouter:
    router = APIRouter(prefix="/v1/learning")
    # Reading the log and scoring releases are slow, and must not crowd out the ingress's other
    # work. One thread also keeps two clicks from queueing the same rows twice.
    slow = ThreadPoolExecutor(1, "learning")

    async def admit(request: Request, scope: Scope) -> tuple[Caller, JobQueue]:
        if jobs is None:
            message = "This server learns nothing. Start it with --learn."
            raise ApiError(400, "learning_is_off", message)
        return await gate.admit(request, scope), jobs

    async def submit(queue: JobQueue, caller: Caller, make: Callable[..., Job]) -> Response:
        await (kept := require_log(log)).flushed()
        return await _reply(
            lambda: job_views.summary(queue, make(queue, kept, caller), caller), slow
        )

    async def move(request: Request, action: Move) -> Response:
        caller, queue = await admit(request, "admin")
        if not job_views.may_move_aliases(caller):
            message = "A release holds every domain, so this needs a key that reaches them all."
            raise ApiError(403, "insufficient_scope", message)
        body = parse(_MoveBody, await uploads.read(request))

        def moved() -> dict[str, Any]:
            action(queue.registry, body.release, aliases.Aliases(body.champion, body.challenger))
            return job_views.listing(queue, caller)

        return await _reply(moved)

    @router.get("")
    async def listing(request: Request) -> Response:
        caller, queue = await admit(request, "learn")
        return await _reply(partial(job_views.listing, queue, caller))

    @router.get("/jobs/{identity}")
    async def outcome(request: Request, identity: str) -> Response:
        caller, queue = await admit(request, "learn")
        return await _reply(partial(job_views.outcome, queue, identity, caller), slow)

    @router.post("/corrections")
    async def corrections(request: Request) -> Response:
        caller, queue = await admit(request, "learn")
        body = parse(_CorrectionsBody, await uploads.read(request))
        options: dict[str, Any] = {"domain": body.domain, "new_answers": body.new_answers}
        return await submit(queue, caller, partial(from_inbox.learn_corrections, **options))

    @router.post("/requests")
    async def requests(request: Request) -> Response:
        caller, queue = await admit(request, "learn")
        body = parse(_RequestsBody, await uploads.read(request))
        try:
            domain = check_name(body.domain, "domain")
        except InputError:
            advice = "give a letter and then up to 99 letters, digits, _ or -, but not auto or base"
            raise invalid("domain", advice) from None
        rows = {(each.id, each.index) for each in body.requests}
        make = partial(from_inbox.learn_requests, domain=domain, rows=rows)
        return await submit(queue, caller, make)

    @router.post("/promote")
    async def promote(request: Request) -> Response:
        return await move(request, aliases.promote)

    @router.post("/rollback")
    async def rollback(request: Request) -> Response:
        return await move(request, aliases.roll_back)

    return router


async def _reply(work: Callable[[], dict[str, Any]], thread: Executor | None = None) -> Response:
    """Run blocking work in a thread, and turn its result or its error into a reply."""
    try:
        body = await asyncio.get_running_loop().run_in_executor(thread, work)
    except EndedError:  # Its message may name a purged domain.
        message = "This release, or the one before it, has been deleted."
        raise ApiError(410, "release_ended", message) from None
    except InputError as error:
        raise ApiError(
            404 if isinstance(error, NotFoundError) else 400, error.code, str(error)
        ) from None
    except CfrError as error:
        logger.warning("The agent cannot be read or changed: %s", error)
        message = "The agent cannot be read or changed. The server's output has the cause."
        raise ApiError(503, "registry_unavailable", message) from None
    return JSONResponse(body, 200, {"Cache-Control": "no-store"})
