"""The judge of a job's release: the server's teacher, for a domain with the scorer `judge`."""

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.registry.keys import read_keys
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.progress import Progress
from cfr_ray.serving.jobs.records import Job
from cfr_ray.teacher.endpoint import Endpoint
from cfr_ray.teacher.judging import TeacherJudge
from cfr_ray.workflows.teacher_access import TeacherAccess


def judge_for(
    job: Job, registry: Registry, head: Release, teacher: Endpoint | None, progress: Progress
) -> TeacherJudge:
    """Without a teacher, or for a key that is barred from it, it has only the kept verdicts."""
    values = {f"teacher.{key}": value for key, value in teacher.settings} if teacher else {}
    access = TeacherAccess(registry.home, registry.agent, head, RequestedSettings.of(None, values))
    if teacher and job.request.owner:
        key = read_keys(registry).keys.get(job.request.owner)
        teacher = teacher if key and not key.no_teacher else None
    return access.judge(teacher.url if teacher else None, progress)
