"""What all routes for files and jobs do first: admit the caller, and find the queue."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request

from cfr_ray.errors import InputError, NotFoundError, StorageError
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.jobs.queue import JobQueue, QueueFullError
from cfr_ray.serving.protocol import ApiError

logger = logging.getLogger("ray.serve")


@asynccontextmanager
async def admitted(
    request: Request, gate: Gate, jobs: JobQueue | None
) -> AsyncIterator[tuple[Caller, JobQueue]]:
    """Yield the caller and the queue, and turn the queue's errors into the API's."""
    caller = await gate.admit(request, "learn")
    if jobs is None:
        raise ApiError(404, "learning_is_off", "This server was started without --learn.")
    try:
        yield caller, jobs
    except InputError as error:
        status = {NotFoundError: 404, QueueFullError: 429}.get(type(error), 400)
        raise ApiError(status, error.code, str(error)) from None
    except (OSError, StorageError):
        logger.exception("A file or a job could not be read or stored.")
        message = "The server's storage failed, or is full. Its log has the cause."
        raise ApiError(503, "storage", message) from None
