"""What an agent keeps in its home about a teacher. The address is never among it."""

from pathlib import Path

from cfr_ray.config.settings import TeacherSettings
from cfr_ray.registry.home import Home
from cfr_ray.teacher.endpoint import Endpoint
from cfr_ray.teacher.journal import Journal


def endpoint_for(home: Home, agent: str, url: str, settings: TeacherSettings) -> Endpoint:
    """Return the checked endpoint, with the one budget that the agent's commands all share."""
    endpoint = Endpoint.of(url, settings, _folder(home, agent) / "requests")
    home.writable.create()
    return endpoint


def verdicts_of(home: Home, agent: str) -> Journal:
    """Return the journal of the judge's verdicts. It has a digest of each pair, and no text."""
    return Journal(_folder(home, agent) / "verdicts.jsonl")


def _folder(home: Home, agent: str) -> Path:
    return home.writable.folder / "teacher" / agent
