"""`/v1/fine_tuning/jobs`, as OpenAI's client sends it."""

from asyncio import to_thread
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import QueryParams

from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.api.body import parse, unsupported
from cfr_ray.serving.jobs.admission import admitted
from cfr_ray.serving.jobs.job_body import Hyperparameters, JobBody
from cfr_ray.serving.jobs.paging import page
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.records import Event, Job
from cfr_ray.serving.jobs.store import no_such_job
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.uploads import Uploads

_FIELD_AT_FAULT = {"bad_data": "training_file"}


def job_routes(gate: Gate, jobs: JobQueue | None, uploads: Uploads) -> APIRouter:
    router = APIRouter(prefix="/v1/fine_tuning/jobs")

    @router.post("")
    async def create(request: Request) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            body = parse(JobBody, await uploads.read(request))
            return JSONResponse(_shown(await to_thread(body.submit, queue, caller), caller))

    @router.get("")
    async def list_jobs(request: Request) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            query = request.query_params
            shown = [
                _shown(job, caller)
                for job in await to_thread(queue.jobs)
                if caller.reaches(job.request.domain) and _has_metadata(job, query)
            ]
            return JSONResponse(page(shown, query, 20))

    @router.get("/{identity}")
    async def retrieve(request: Request, identity: str) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            return JSONResponse(_shown(await _job_of(caller, queue, identity), caller))

    @router.post("/{identity}/cancel")
    async def cancel(request: Request, identity: str) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            job = await _job_of(caller, queue, identity)
            if job.has_ended and job.status != "cancelled":
                raise ApiError(400, "job_ended", f"The job has {job.status} already.")
            return JSONResponse(_shown(await to_thread(queue.cancel, identity), caller))

    @router.get("/{identity}/events")
    async def events(request: Request, identity: str) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            job = await _job_of(caller, queue, identity)
            found = await to_thread(queue.events, identity, caller.reaches)
            shown = [_shown_event(job, number, event) for number, event in enumerate(found)]
            return JSONResponse(page(shown[::-1], request.query_params, 20))

    @router.get("/{identity}/checkpoints")
    async def checkpoints(request: Request, identity: str) -> Response:
        """A job releases only its best checkpoint, which is its model."""
        async with admitted(request, gate, jobs) as (caller, queue):
            await _job_of(caller, queue, identity)
            return JSONResponse(page([], request.query_params, 10))

    @router.post("/{identity}/pause")
    @router.post("/{identity}/resume")
    async def pause(request: Request) -> Response:
        async with admitted(request, gate, jobs):
            raise unsupported(request.url.path.rpartition("/")[2], "a job can only be cancelled")

    return router


async def _job_of(caller: Caller, queue: JobQueue, identity: str) -> Job:
    job = await to_thread(queue.get, identity)
    if not caller.reaches(job.request.domain):
        raise no_such_job(identity)
    return job


def _has_metadata(job: Job, query: QueryParams) -> bool:
    """The filter is `metadata[KEY]=VALUE`, or `metadata=null` for the jobs that have none."""
    metadata = job.request.metadata or {}
    if query.get("metadata") == "null":
        return not metadata
    wanted = {key[9:-1]: value for key, value in query.items() if key.startswith("metadata[")}
    return wanted.items() <= metadata.items()


def _shown(job: Job, caller: Caller) -> dict[str, Any]:
    job = job.seen_by(caller.reaches)
    request, outcome, error = job.request, job.outcome, job.error
    # A job from the pages was not made by this route.
    unasked = {"hyperparameters": Hyperparameters().model_dump(), "seed": 0, "training_file": ""}
    asked = request.details.get("openai", unasked | {"model": request.domain})
    answers = job.status == "succeeded" and outcome is not None and outcome.promoted
    return {
        "id": job.id,
        "object": "fine_tuning.job",
        "organization_id": "cfr-ray",
        "status": job.status,
        "created_at": int(job.created),
        "finished_at": job.finished and int(job.finished),
        "estimated_finish": None,
        "fine_tuned_model": request.domain if answers else None,
        "error": error and error.model_dump() | {"param": _FIELD_AT_FAULT.get(error.code)},
        "validation_file": None,
        **asked,
        "method": {
            "type": "supervised",
            "supervised": {"hyperparameters": asked["hyperparameters"]},
        },
        "metadata": request.metadata,
        "integrations": [],
        "result_files": [],
        "trained_tokens": None,
        "cfr": {"domain": request.domain, "outcome": outcome and outcome.model_dump()},
    }


def _shown_event(job: Job, number: int, event: Event) -> dict[str, Any]:
    return {
        "id": f"ftevent-{job.id.partition('-')[2]}-{number}",
        "object": "fine_tuning.job.event",
        "created_at": int(event.created),
        "level": event.level,
        "message": event.message,
        "type": "message",
        "data": event.model_dump(include={"stage", "done", "total"}) if event.stage else {},
    }
