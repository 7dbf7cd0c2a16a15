"""Joining the queue to a server: its routes, and the replicas whose release it waits for."""

import asyncio

from fastapi import FastAPI

from cfr_ray.config.settings import Settings
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.jobs.file_routes import file_routes
from cfr_ray.serving.jobs.job_routes import job_routes
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.uploads import Uploads

_STATE_SECONDS = 30


def add_job_routes(app: FastAPI, jobs: JobQueue | None, settings: Settings) -> None:
    """Without a queue, the routes say that learning is off."""
    uploads = Uploads(settings.serve.body_seconds)
    app.include_router(file_routes(app.state.gate, jobs, uploads))
    app.include_router(job_routes(app.state.gate, jobs, uploads))


async def start_queue(jobs: JobQueue, dispatcher: Dispatcher) -> None:
    """Call it on the loop that answers requests."""
    loop = asyncio.get_running_loop()

    def served() -> int | None:
        states = asyncio.run_coroutine_threadsafe(dispatcher.states(), loop).result(_STATE_SECONDS)
        return min((state.release or 0 for state in states), default=None)

    await asyncio.to_thread(jobs.start, served)
