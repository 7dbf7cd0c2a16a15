"""The queue of an agent's jobs. Its methods block on the disk, so call them in a thread."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.data.sources import check_name
from cfr_ray.errors import InputError
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.serving.jobs.files import FileStore
from cfr_ray.serving.jobs.records import Event, Job, JobRequest, Reaches
from cfr_ray.serving.jobs.runners import InOwnProcess, Runner
from cfr_ray.serving.jobs.store import JobStore
from cfr_ray.serving.jobs.supervisor import Served, Supervisor

MAX_OPEN_JOBS = 100
_CANCEL_SECONDS = 30


class QueueFullError(InputError):
    code = "too_many_jobs"


class JobQueue:
    """Jobs learn one at a time, in the order in which they came."""

    def __init__(
        self,
        home: Home,
        agent: str,
        settings: Settings,
        learner: Runner | None = None,
        checker: Runner | None = None,
    ) -> None:
        """`settings` are the server's. Both runners default to a process on this machine."""
        self.store = JobStore(home, agent)
        self.files = FileStore(self.store.root / "files")
        self.registry = Registry(home, agent)
        self._settings = settings
        here = InOwnProcess(os.environ)
        runners = {"learn": learner or here, "check": checker or here}
        self._supervisor = Supervisor(self.store, self.files, self.registry, settings, runners)

    def start(self, served: Served | None = None) -> None:
        """Resume the stored jobs. With `served`, a job succeeds only once its release answers."""
        self.store.folders.delete_abandoned()
        self.files.folders.delete_abandoned()
        self._supervisor.start(served)

    def close(self) -> None:
        """Stop running jobs. They stay in the queue, for the next server."""
        self._supervisor.close()

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield an empty folder for a job's data. It is deleted unless `submit` takes it.

        Rows can name only files within it, so give their images' paths relative to their file.
        """
        with self.store.folders.new() as folder:
            (upload := self.store.upload(folder.name)).mkdir()
            yield upload

    def submit(self, staged: Path, request: JobRequest, events: Sequence[Event] = ()) -> Job:
        """Queue a job on a folder from `staging`. `events` are its first."""
        check_name(request.domain, "domain")
        own = {
            "cache.dir": self._settings.cache.dir,
            "cluster.gpus_per_worker": self._settings.cluster.gpus_per_worker,
        }
        settings = {key: value for key, value in own.items() if value is not None}
        request = request.model_copy(update={"settings": settings | request.settings})
        RequestedSettings.of(None, request.settings).for_command("learn")
        identity = staged.parent.name
        with self.store.lock():
            ahead = sum(not job.has_ended for job in self.store.all())
            if ahead >= MAX_OPEN_JOBS:
                raise QueueFullError(f"{ahead} jobs are open already. Wait for one to end.")
            for event in events:
                self.store.add_event(identity, event)
            # Learning begins with the same check, so only a job that must wait needs its own.
            job = Job(
                id=identity, request=request, status="validating_files" if ahead else "queued"
            )
            self.store.save(job)
        self._supervisor.wake()
        return job

    def get(self, identity: str) -> Job:
        """Raises NotFoundError. Show a caller only `job.seen_by(caller.reaches)`."""
        job = self.store.get(identity)
        self._supervisor.wake(job)  # The server that ran it may have gone.
        return job

    def jobs(self) -> list[Job]:
        """Return every job, the newest first."""
        return self.store.all()[::-1]

    def events(self, identity: str, reaches: Reaches = lambda domain: True) -> list[Event]:
        """Return a job's events, the oldest first, but for those about domains out of reach."""
        job = self.get(identity)
        events = [each for each in self.store.events(identity) if all(map(reaches, each.domains))]
        if job.finished:
            events.append(_last_event(job.seen_by(reaches)))
        return events

    def cancel(self, identity: str) -> Job:
        """End a job, and return it. One that has made its release already goes on to its end."""
        with self.store.lock():
            job = self.store.get(identity)
            if job.has_ended:
                return job
            if job.status == "queued":
                return self._supervisor.end(job, "cancelled")
            self.store.save(job, cancelling=True)
        return self.wait(identity, _CANCEL_SECONDS, lambda job: not job.cancelling)

    def wait(
        self, identity: str, seconds: float, until: Callable[[Job], bool] = lambda job: False
    ) -> Job:
        """Return the job once it has ended, or `until` holds, or so many seconds have passed."""
        deadline = time.monotonic() + seconds
        job = self.get(identity)
        while not (job.has_ended or until(job)) and time.monotonic() < deadline:
            time.sleep(0.05)
            job = self.get(identity)
        return job

    def delete_file(self, identity: str) -> None:
        """Delete an uploaded file, and the copies that `serve.keep_files` kept for ended jobs."""
        with self.store.lock():
            self.files.folders.delete(identity)
            for job in self.store.all():
                if job.has_ended and identity in job.request.files:
                    self.store.delete_upload(job.id)


def _last_event(job: Job) -> Event:
    assert job.finished
    if job.error:
        return Event(message=job.error.message, level="error", created=job.finished)
    if job.outcome is None:
        return Event(message="The job was cancelled.", created=job.finished)
    release, domain = job.outcome.release, job.request.domain
    if job.outcome.promoted:
        message = f"The job has succeeded. {domain} answers, from release {release}."
        return Event(message=message, created=job.finished)
    message = f"Release {release} does not answer until it is promoted: {job.outcome.reason}."
    return Event(message=message, level="warn", created=job.finished)
