"""Deleting a purged domain's jobs, whose events and kept files hold its rows."""

from cfr_ray.registry.home import Home
from cfr_ray.serving.jobs.files import FileStore
from cfr_ray.serving.jobs.store import JobStore


def delete_jobs(home: Home, agent: str, domain: str) -> list[str]:
    """Delete the domain's ended jobs with their files, and list those that are still open."""
    store, left = JobStore(home, agent), []
    files = FileStore(store.root / "files")
    with store.lock():
        for job in (each for each in store.all() if each.request.domain == domain):
            if not job.has_ended:
                left.append(f"The job {job.id}, which is {job.status}. Cancel it, and purge again.")
                continue
            for identity in job.request.files:
                files.folders.delete(identity)
            store.folders.delete(job.id)
    return left
