"""All that runs in the ingress: the HTTP application, the log, the jobs and the teacher."""

import asyncio
from typing import TYPE_CHECKING

from cfr_ray.config.settings import Settings
from cfr_ray.registry.home import Home
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.jobs.mounting import add_job_routes, start_queue
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.runners import Runner
from cfr_ray.serving.lessons.learner import Learner
from cfr_ray.serving.request_log import RequestLog
from cfr_ray.serving.routes import http_app
from cfr_ray.teacher.endpoint import Endpoint

if TYPE_CHECKING:
    from cfr_ray.serving.takeover.service import Takeover


class Front:
    def __init__(
        self,
        dispatcher: Dispatcher,
        home: Home,
        agent: str,
        settings: Settings,
        key_digest: bytes | None,
        prefix: str,
        runners: tuple[Runner, ...],
        teacher: Endpoint | None,
    ) -> None:
        """It has a job queue only if it is given `runners`."""
        self._dispatcher = dispatcher
        self.log = RequestLog(agent, settings) if settings.serve.log else None
        self.jobs = JobQueue(home, agent, settings, *runners) if runners else None
        self.takeover: Takeover | None = None
        if teacher:
            from cfr_ray.serving.takeover import service  # It imports openai.

            self.takeover = service.Takeover(teacher, agent, settings, dispatcher, self.log)
        self.learner: Learner | None = None
        if self.takeover and self.jobs and self.log:
            self.learner = Learner(self.jobs, self.log.writer.folder, self.takeover.tasks.outdated)
        open_jobs = self.jobs if settings.serve.learn else None
        self.app = http_app(
            dispatcher,
            settings,
            key_digest,
            prefix,
            self.log,
            home,
            agent,
            open_jobs,
            self.takeover,
            self.learner,
        )
        add_job_routes(self.app, open_jobs, settings)

    async def start(self) -> None:
        """Call it on the loop that answers requests."""
        if self.jobs:
            await start_queue(self.jobs, self._dispatcher)
        if self.learner:
            self.learner.start()

    async def close(self) -> None:
        if self.takeover:
            await self.takeover.close()
        if self.learner:
            await asyncio.to_thread(self.learner.close)
        if self.jobs:
            await asyncio.to_thread(self.jobs.close)
        if self.log:
            await asyncio.to_thread(self.log.writer.close)


def needs_jobs(home: Home, reference: str, settings: Settings, teacher: Endpoint | None) -> bool:
    """Return whether the server learns, from callers' jobs or from its teacher's answers."""
    can_change = not (home.is_export or reference.isdecimal())
    return settings.serve.learn or bool(teacher and settings.serve.log and can_change)
