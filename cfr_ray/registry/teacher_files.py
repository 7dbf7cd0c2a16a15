"""What an agent keeps in its home about a teacher. The address is never among it."""

from pathlib import Path

from cfr_ray.config.settings import TeacherSettings
from cfr_ray.registry.home import Home
from cfr_ray.teacher.endpoint import Endpoint


def endpoint_for(home: Home, agent: str, url: str, settings: TeacherSettings) -> Endpoint:
    """Return the checked endpoint, with the one budget that the agent's commands all share."""
    return Endpoint.of(url, settings, _folder(home, agent) / "requests")


def _folder(home: Home, agent: str) -> Path:
    return home.writable.folder / "teacher" / agent
