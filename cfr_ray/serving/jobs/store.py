"""An agent's jobs on disk, in a folder each, so that they outlast the server."""

import json
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cfr_ray.data.location import UPLOAD_FOLDER, Location
from cfr_ray.errors import NotFoundError, StorageError
from cfr_ray.registry.home import Home
from cfr_ray.serving.jobs.records import FORMAT, Ending, Event, Job

_ID = re.compile(r"[a-z]+-[0-9a-f]{24}")
_ABANDONED_SECONDS = 24 * 60 * 60


class Folders:
    """Folders by id, each with a record. One without its record is still being filled."""

    def __init__(self, root: Path, prefix: str, record_name: str) -> None:
        self._root, self._prefix, self._record_name = root, prefix, record_name

    def folder(self, identity: str) -> Path:
        return self._root / identity

    @contextmanager
    def new(self) -> Iterator[Path]:
        """Yield an empty folder, which is deleted unless a record is written to it."""
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := self.folder(f"{self._prefix}-{secrets.token_hex(12)}")).mkdir()
        try:
            yield folder
        finally:
            if not (folder / self._record_name).exists():
                shutil.rmtree(folder, ignore_errors=True)

    def read(self, identity: str) -> dict[str, Any] | None:
        if not _ID.fullmatch(identity):
            return None
        try:
            fields: dict[str, Any] = json.loads(self._record(identity).read_bytes())
        except FileNotFoundError:
            return None
        if fields["format"] > FORMAT:
            raise StorageError(f"{identity} was stored by a newer cfr-ray. Upgrade this one.")
        return fields

    def read_all(self) -> list[dict[str, Any]]:
        """Return every record, the oldest first."""
        found = (self.read(folder.name) for folder in self._root.glob(f"{self._prefix}-*"))
        return sorted(filter(None, found), key=lambda fields: fields["created"])

    def write(self, identity: str, record: BaseModel) -> None:
        Location.of(self._record(identity)).write_whole(record.model_dump_json().encode())

    def delete(self, identity: str) -> None:
        self._record(identity).unlink(missing_ok=True)
        shutil.rmtree(self.folder(identity), ignore_errors=True)

    def delete_abandoned(self) -> None:
        """Delete what a server was filling when it was killed."""
        for folder in self._root.glob(f"{self._prefix}-*"):
            with suppress(FileNotFoundError):
                is_old = time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS
                if is_old and not (folder / self._record_name).exists():
                    self.delete(folder.name)

    def _record(self, identity: str) -> Path:
        return self.folder(identity) / self._record_name


class JobStore:
    def __init__(self, home: Home, agent: str) -> None:
        self.home, self.agent = home, agent
        self.root = home.folder / "jobs" / agent
        self.folders = Folders(self.root / "jobs", "ftjob", "job.json")

    def lock(self) -> AbstractContextManager[bool]:
        """Hold it from reading a job to saving it."""
        return self.home.lock(f"jobs-{self.agent}")

    def get(self, identity: str) -> Job:
        if (fields := self.folders.read(identity)) is None:
            raise no_such_job(identity)
        return Job.model_validate(fields)

    def all(self) -> list[Job]:
        """Return every job, the oldest first."""
        return [Job.model_validate(fields) for fields in self.folders.read_all()]

    def save(self, job: Job, **changes: Any) -> Job:
        self.folders.write(job.id, job := job.model_copy(update=changes))
        return job

    def upload(self, identity: str) -> Path:
        """The folder with the job's data. Its rows can reach nothing outside it."""
        return self.folders.folder(identity) / UPLOAD_FOLDER

    def delete_upload(self, identity: str) -> None:
        shutil.rmtree(self.upload(identity), ignore_errors=True)

    def output(self, identity: str) -> Path:
        """What the job's process has printed. It is for the server's operator alone."""
        return self.folders.folder(identity) / "output.log"

    def add_event(self, identity: str, event: Event) -> None:
        # The line break comes first, so that a line which a kill cut short spoils no other.
        with open(self._events(identity), "ab", buffering=0) as file:
            file.write(b"\n" + event.model_dump_json(exclude_defaults=True).encode())

    def events(self, identity: str) -> list[Event]:
        events = []
        with suppress(FileNotFoundError):
            for line in self._events(identity).read_bytes().split(b"\n"):
                with suppress(ValueError):  # It is empty, or half written.
                    events.append(Event.model_validate_json(line))
        return events

    def ending(self, identity: str, step: str) -> Ending | None:
        try:
            return Ending.model_validate_json(self._ending(identity, step).read())
        except FileNotFoundError:
            return None

    def save_ending(self, identity: str, step: str, ending: Ending) -> None:
        self._ending(identity, step).write_whole(ending.model_dump_json().encode())

    def _events(self, identity: str) -> Path:
        return self.folders.folder(identity) / "events.jsonl"

    def _ending(self, identity: str, step: str) -> Location:
        return Location.of(self.folders.folder(identity) / f"{step}.json")


def no_such_job(identity: str) -> NotFoundError:
    return NotFoundError(f"No job has the id {identity!r:.80}.")
