"""Uploaded files, which wait on disk for the job that names them."""

import time
from pathlib import Path

from pydantic import Field

from cfr_ray.errors import NotFoundError
from cfr_ray.serving.jobs.records import FORMAT, Record
from cfr_ray.serving.jobs.store import Folders

CONTENT = "content"


class StoredFile(Record):
    format: int = FORMAT
    id: str
    name: str
    size: int
    owner: str | None
    """The name of the key that uploaded it."""
    created: float = Field(default_factory=time.time)
    expires: float | None = None


class FileStore:
    def __init__(self, root: Path) -> None:
        self.folders = Folders(root, "file", "file.json")

    def get(self, identity: str) -> StoredFile:
        fields = self.folders.read(identity)
        if not (fields and self._is_kept(file := StoredFile.model_validate(fields))):
            raise no_such_file(identity)
        return file

    def all(self) -> list[StoredFile]:
        """Return every file, the oldest first."""
        return [*filter(self._is_kept, map(StoredFile.model_validate, self.folders.read_all()))]

    def content(self, identity: str) -> Path:
        return self.folders.folder(identity) / CONTENT

    def _is_kept(self, file: StoredFile) -> bool:
        """Delete the file if it has expired, and return whether it is still there."""
        if has_expired := file.expires is not None and file.expires < time.time():
            self.folders.delete(file.id)
        return not has_expired


def no_such_file(identity: str) -> NotFoundError:
    return NotFoundError(
        f"No file has the id {identity!r:.80}. A file is deleted when its job ends, so upload it "
        "again for another job."
    )
