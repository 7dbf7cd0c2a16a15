"""One command's way to the teacher, under the agent's settings and the command's own."""

from dataclasses import dataclass

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import TeacherSettings
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.teacher_files import endpoint_for, verdicts_of
from cfr_ray.runtime.progress import Progress
from cfr_ray.teacher.endpoint import Endpoint
from cfr_ray.teacher.judging import TeacherJudge


@dataclass(frozen=True)
class TeacherAccess:
    home: Home
    agent: str
    newest: Release | None
    """Its bars hold also for a command that reads an older release."""
    requested: RequestedSettings

    @property
    def settings(self) -> TeacherSettings:
        return self.requested.teacher(
            self.newest.manifest.defaults.teacher if self.newest else None
        )

    @property
    def merged_into(self) -> dict[str, str]:
        return self.newest.manifest.merged_into if self.newest else {}

    def endpoint(self, url: str) -> Endpoint:
        return endpoint_for(self.home, self.agent, url, self.settings)

    def judge(self, url: str | None, progress: Progress) -> TeacherJudge:
        endpoint = None if url is None else self.endpoint(url)
        journal = verdicts_of(self.home, self.agent)
        return TeacherJudge(
            endpoint, self.settings, self.merged_into, journal, progress.stage, progress.warn
        )
