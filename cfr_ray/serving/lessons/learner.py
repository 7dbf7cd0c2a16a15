"""The thread that follows the log, and queues a job whenever a task has enough new rows.

It stores nothing of its own. A release says how far into the log each domain has learned, and the
queue says what was tried since, so a restart, a rollback and a second server need no special care.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator

from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.registry.forgetting import forgotten_at
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import CHALLENGER, CHAMPION
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.records import Job
from cfr_ray.serving.lessons.history import (
    delete_old_lessons,
    lessons_by_task,
    open_lessons,
    taking_rows,
)
from cfr_ray.serving.lessons.log_index import LogIndex
from cfr_ray.serving.lessons.planning import Outdated, Pace, Task
from cfr_ray.serving.lessons.staging import submit

logger = logging.getLogger("ray.serve")
_PAUSE_SECONDS, _RETRY_SECONDS = 1, 30
_REST = 20
"""It rests this many times as long as a look at the log took, since requests share its process."""
_FAILURES_TO_REPORT = 3
_STOPPED = "The teacher's answers cannot be learned. The server's log has the cause."
_FAILING = "Learning a task from the teacher keeps failing. The server's log has the cause."


class Learner:
    def __init__(
        self,
        jobs: JobQueue,
        folder: LogFolder,
        outdated: Callable[[str], Outdated],
        pace: Pace | None = None,
    ) -> None:
        """`outdated` gives the teacher's changes of mind on a task. It is called on a thread."""
        self.pace = pace or Pace()
        self._jobs, self._outdated = jobs, outdated
        self._index = LogIndex(folder, jobs.store.agent)
        self._looking, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._planned_for: object = None
        """The state in which nothing was due."""
        self._is_stopped = self._is_failing = False
        self._waiting: int | None = None
        self._reported: set[str] = set()

    @property
    def problems(self) -> list[str]:
        """They are public, so they name no task."""
        return [_STOPPED] * self._is_stopped + [_FAILING] * self._is_failing

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()

    def catch_up(self) -> None:
        """Return once all that is due has been learned, or has failed."""
        while not self._closed.is_set() and (job := self._look()):
            self._jobs.wait(job.id, _PAUSE_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            began = time.thread_time()
            try:
                self._look()
                pause = max(_PAUSE_SECONDS, _REST * (time.thread_time() - began))
                self._is_stopped = False
            except Exception:  # MLflow or the disk may come back.
                logger.exception("The teacher's answers could not be learned. It is tried again.")
                pause, self._is_stopped = _RETRY_SECONDS, True
            self._closed.wait(min(pause, _RETRY_SECONDS))

    def _look(self) -> Job | None:
        """Return the open job, which is a new one if none was open and one is due."""
        store = self._jobs.store
        with self._looking, taking_rows(store.home, store.agent):
            # One job at a time: it has the newest rows, and people's jobs wait for no backlog.
            if running := open_lessons(store):
                self._planned_for = None
                return running[0]
            if self._index.refresh():
                self._planned_for = None
            aliases = self._jobs.registry.aliases()
            if aliases == self._planned_for or self._is_held_up(aliases):
                return None
            release = self._jobs.registry.release(CHALLENGER)
            tasks = [*self._tasks(release)]
            self._report_failures(tasks)
            for task in sorted(tasks, key=lambda task: task.jobs[-1].created if task.jobs else 0):
                if plan := task.plan(self.pace):
                    delete_old_lessons(store, [*task.jobs])
                    self._planned_for = None
                    return submit(self._jobs, self._index, release, task, plan)
            self._planned_for = aliases
            return None

    def _is_held_up(self, aliases: dict[str, int]) -> bool:
        """Whether a release waits for a person. A new one would take it into service."""
        waiting = (
            aliases.get(CHALLENGER) if aliases.get(CHALLENGER) != aliases.get(CHAMPION) else None
        )
        if waiting and waiting != self._waiting:
            logger.warning(
                "Nothing is learned from the teacher until release %d is promoted or rolled back.",
                waiting,
            )
        self._waiting = waiting
        return waiting is not None

    def _tasks(self, release: Release) -> Iterator[Task]:
        """A domain has the lines of the tasks that were merged into it too."""
        manifest, answers, feedback = (
            release.manifest,
            self._index.answers(),
            self._index.feedback(),
        )
        names: dict[str, list[str]] = {}
        for name in sorted({*answers, *feedback}):
            names.setdefault(manifest.merged_into.get(name, name), []).append(name)
        jobs = lessons_by_task(self._jobs.store)
        for name, own in names.items():
            since = forgotten_at(self._jobs.registry, name)
            yield Task(
                name,
                manifest.domain(name),
                manifest.defaults,
                [each for part in own for each in answers.get(part, ()) if each.time > since],
                [e for part in own for e in feedback.get(part, ()) if e.request.time > since],
                self._outdated(name),
                [job for job in jobs.get(name, ()) if job.created > since],
            )

    def _report_failures(self, tasks: list[Task]) -> None:
        latest = [task.jobs[-1] for task in tasks if task.jobs]
        for job in latest:
            if job.error and job.id not in self._reported:
                logger.warning("%s was not learned: %s", job.request.domain, job.error.message)
        self._reported = {job.id for job in latest}
        self._is_failing = any(
            sum(bool(job.error) for job in task.jobs[-_FAILURES_TO_REPORT:]) == _FAILURES_TO_REPORT
            for task in tasks
        )
