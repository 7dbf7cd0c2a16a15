"""The jobs that a server has made from its log."""

from contextlib import AbstractContextManager

from cfr_ray.registry.home import Home
from cfr_ray.serving.jobs.records import Job
from cfr_ray.serving.jobs.store import JobStore

_KEPT_A_TASK = 20


def taking_rows(home: Home, agent: str) -> AbstractContextManager[bool]:
    """Hold it from reading rows in the log to submitting their job, or to keep that out."""
    return home.lock(f"lessons-{agent}")


def open_lessons(store: JobStore) -> list[Job]:
    return [job for job in store.all() if job.request.lesson and not job.has_ended]


def lessons_by_task(store: JobStore) -> dict[str, list[Job]]:
    """Return each task's jobs, the oldest first."""
    found: dict[str, list[Job]] = {}
    for job in store.all():
        if job.request.lesson:
            found.setdefault(job.request.domain, []).append(job)
    return found


def delete_old_lessons(store: JobStore, jobs: list[Job]) -> None:
    """Keep the records of a task's latest jobs of each kind."""
    for corrects in (False, True):
        own = [
            job for job in jobs if job.request.lesson and job.request.lesson.corrects == corrects
        ]
        for job in own[:-_KEPT_A_TASK]:
            if job.has_ended:
                store.folders.delete(job.id)
