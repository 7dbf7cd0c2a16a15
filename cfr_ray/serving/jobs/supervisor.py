"""Taking stored jobs through their steps. It has threads only while a job is open."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import CHAMPION, Registry
from cfr_ray.runtime.cache import Cache
from cfr_ray.serving.jobs.files import FileStore
from cfr_ray.serving.jobs.records import Ending, Event, Failure, Job, Outcome, Status
from cfr_ray.serving.jobs.runners import Runner, Step
from cfr_ray.serving.jobs.store import JobStore

logger = logging.getLogger("ray.serve")
Served = Callable[[], int | None]
"""Returns the oldest release from which a replica answers."""
_AWAITING: dict[Step, tuple[Status, ...]] = {
    "check": ("validating_files",),
    "learn": ("queued", "running"),
}
_POLL_SECONDS, _RETRY_SECONDS = 0.1, 5
_MOST_CRASHES = 3
_LOADING_SECONDS = 30 * 60
_UNREACHED = (
    "The job's process cannot be started or reached, and the server keeps trying. On a cluster, "
    "that needs Ray's dashboard. The server's log has the cause."
)


class Supervisor:
    """Each step has a thread and a lock, so of all servers on a home only one runs a job."""

    def __init__(
        self,
        store: JobStore,
        files: FileStore,
        registry: Registry,
        settings: Settings,
        runners: Mapping[str, Runner],
    ) -> None:
        self._store, self._files, self._registry = store, files, registry
        self._settings, self._runners = settings, runners
        self._served: Served | None = None
        self._threads: dict[Step, threading.Thread] = {}
        self._changing = threading.Lock()
        self._closed = threading.Event()
        self._closed.set()

    def start(self, served: Served | None) -> None:
        self._served = served
        self._closed.clear()
        self.wake()

    def close(self) -> None:
        with self._changing:
            self._closed.set()
            threads = list(self._threads.values())
        for thread in threads:
            thread.join()

    def wake(self, job: Job | None = None) -> None:
        """Start a thread for the step that this job awaits, or for those that any job does."""
        with self._changing:
            for step in _AWAITING.keys() - self._threads.keys():
                if (job is None or job.status in _AWAITING[step]) and self._next(step):
                    thread = threading.Thread(target=self._work, args=[step], daemon=True)
                    self._threads[step] = thread
                    thread.start()

    def end(self, job: Job, status: Status, **changes: Any) -> Job:
        """Delete a job's data, and save its last state. The caller holds the store's lock."""
        if job.request.lesson or not self._settings.serve.keep_files:
            self._delete_files(job)
        changes |= {"finished": time.time(), "cancelling": False}
        return self._store.save(job, status=status, **changes)

    def _delete_files(self, job: Job) -> None:
        others = [each for each in self._store.all() if each.id != job.id and not each.has_ended]
        for identity in set(job.request.files).difference(*(o.request.files for o in others)):
            self._files.folders.delete(identity)
        self._store.delete_upload(job.id)

    def _next(self, step: Step) -> Job | None:
        """The job to take through this step. None overtakes one that is still being checked."""
        if self._closed.is_set():
            return None
        jobs = [job for job in self._store.all() if not job.has_ended]
        candidates = jobs[:1] if step == "learn" else jobs
        return next((job for job in candidates if job.status in _AWAITING[step]), None)

    def _work(self, step: Step) -> None:
        while True:
            with self._changing:
                if self._next(step) is None:
                    del self._threads[step]
                    return
            try:
                with self._store.home.lock(f"jobs-{self._store.agent}.{step}", wait=False) as held:
                    if held and (job := self._next(step)):
                        self._advance(job, step)
                if not held:
                    self._closed.wait(1)
                self.wake()
            except Exception:  # MLflow or the disk may come back, and the job is still stored.
                logger.exception("A job could not go on. It is tried again shortly.")
                self._closed.wait(_RETRY_SECONDS)

    def _advance(self, job: Job, step: Step) -> None:
        """Run the step unless it has ended already, and act on how it ended."""
        store = self._store
        with store.lock():
            if (job := store.get(job.id)).has_ended:
                return
            if step == "learn":
                job = store.save(job, status="running")
        if store.ending(job.id, step) is None:
            self._run(job, step)
        ending = store.ending(job.id, step)
        if ending and ending.outcome and ending.outcome.promoted:
            ending = self._once_served(ending.outcome)
        if self._closed.is_set():
            return
        head = self._registry.head()
        names = [domain.name for domain in head.manifest.domains] if head else []
        names += head.manifest.merged_into if head else ()
        with store.lock():
            job = store.get(job.id)
            others = tuple(name for name in names if name != job.request.domain)
            self._settle(job.model_copy(update={"other_domains": others}), ending, head)

    def _run(self, job: Job, step: Step) -> None:
        """Return when the step ends, the job is cancelled, or the server stops."""
        try:
            with self._runners[step].start(self._store, job, step) as running:
                while running.is_alive() and not self._closed.wait(_POLL_SECONDS):
                    if self._store.get(job.id).cancelling:
                        running.kill()
        except (OSError, RuntimeError, ValueError):
            # It may still be running, so this is no crash: the next try joins it.
            if not self._store.get(job.id).cancelling:
                if _UNREACHED not in (event.message for event in self._store.events(job.id)):
                    self._tell(job, _UNREACHED)
                raise

    def _settle(self, job: Job, ending: Ending | None, head: Release | None) -> None:
        if ending and ending.error:
            self.end(job, "failed", outcome=ending.outcome, error=ending.error)
        elif ending and ending.outcome:
            self.end(job, "succeeded", outcome=ending.outcome)
        elif job.cancelling and not is_made_by(head, job, self._store):
            Cache(self._store.home, self._store.agent, self._settings).clear_dead_runs()
            self.end(job, "cancelled")
        elif job.cancelling:
            self._tell(job, "It is too late to cancel: the job has made its release.")
            self._store.save(job, cancelling=False, crashes=job.crashes + 1)
        elif ending:
            self._tell(job, "The data is valid. The job waits for those before it.")
            self._store.save(job, status="queued")
        elif job.crashes + 1 < _MOST_CRASHES:
            self._tell(job, "The job's process stopped, so it starts again.")
            self._store.save(job, crashes=job.crashes + 1)
        else:
            logger.error("%s keeps stopping. See %s", job.id, self._store.output(job.id))
            message = (
                f"The job's process stopped {_MOST_CRASHES} times, perhaps for lack of memory. "
                "The server's log has more."
            )
            self.end(job, "failed", error=Failure(code="failed", message=message))

    def _once_served(self, outcome: Outcome) -> Ending:
        """Wait until every replica answers from the release, or it is no longer the champion."""
        deadline = time.monotonic() + _LOADING_SECONDS
        while self._served and (self._served() or 0) < outcome.release:
            is_rolled_back = self._registry.number(CHAMPION) < outcome.release
            if is_rolled_back or time.monotonic() > deadline or self._closed.wait(0.25):
                cause = "it was rolled back" if is_rolled_back else "/health says why"
                message = f"Release {outcome.release} was made, but is not served: {cause}."
                return Ending(outcome=outcome, error=Failure(code="not_served", message=message))
        return Ending(outcome=outcome)

    def _tell(self, job: Job, message: str) -> None:
        self._store.add_event(job.id, Event(message=message))


def is_made_by(release: Release | None, job: Job, store: JobStore) -> bool:
    """Whether a release has learned from this job's own copy of its data."""
    domain = release.manifest.domain(job.request.domain) if release else None
    data = str(store.upload(job.id) / job.request.data)
    return domain is not None and any(each.uri == data for each in domain.trainings)
