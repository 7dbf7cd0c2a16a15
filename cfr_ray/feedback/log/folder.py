"""The log's files, on a disk or in a bucket.

    log.json                       its format
    requests/TIME-WRITER.jsonl     segments, each of one writer
    feedback/TIME-WRITER.jsonl
    images/SHA256.png              each image once. Its modification time is that of its last use
    erased/TIME-WRITER.jsonl       a note for each erasure
    secrets/ID                     for the hash of `user`, where the server has no MLflow
    tasks/AGENT/TASK.json          with a teacher: each task's promise
    figures/AGENT.json             with a teacher: each task's counts

Pruning deletes only segments, images and notes.
"""

import fcntl
import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pyarrow import fs

from cfr_ray.data.location import Location
from cfr_ray.feedback.log.lines import FORMAT, IMAGE_NAME

REQUESTS, FEEDBACK, IMAGES, ERASED = "requests", "feedback", "images", "erased"
SEGMENT_SECONDS = 3600
"""The longest that a segment is written to."""
_MARKER = "log.json"
_TIME = "%Y%m%dT%H%M%S.%fZ"
_SEGMENT = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-[0-9a-f]{8}\.jsonl")
_IMAGE = re.compile(rf"{IMAGE_NAME}(\.[0-9a-f]{{8}})?")
"""With the last part, it is half written."""


@dataclass(frozen=True)
class LogFile:
    location: Location
    size: int
    began: float
    """For an image, its last use."""
    changed: float


@dataclass(frozen=True)
class LogFolder:
    root: Location

    def create(self) -> None:
        """A new folder is for its owner alone, since it holds what callers asked."""
        if not self.root.scheme:
            Path(self.root.path).mkdir(0o700, parents=True, exist_ok=True)
        if not self.exists():
            (self.root / _MARKER).write(json.dumps({"format": FORMAT}).encode())

    def exists(self) -> bool:
        return (self.root / _MARKER).is_file() or (self.root / REQUESTS).is_folder()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Keep erasing out. Writers do not wait for each other, and a bucket has no lock."""
        with ExitStack() as stack:
            if not self.root.scheme:
                # Where the file system has no locks, it is erasing that fails.
                with suppress(OSError):
                    marker = stack.enter_context(open((self.root / _MARKER).path, "rb"))
                    fcntl.flock(marker, fcntl.LOCK_SH)
            yield

    @contextmanager
    def erasing(self) -> Iterator[None]:
        """Keep the writers of a log on a disk out."""
        with ExitStack() as stack:
            if not self.root.scheme:
                marker = stack.enter_context(open((self.root / _MARKER).path, "ab"))
                fcntl.flock(marker, fcntl.LOCK_EX)
            yield

    def image(self, name: str) -> Location:
        return self.root / IMAGES / name

    def files(self, kind: str) -> list[LogFile]:
        """Oldest first."""
        system, path = (self.root / kind).resolved
        found = []
        for info in system.get_file_info(fs.FileSelector(path, allow_not_found=True)):
            match = (_IMAGE if kind == IMAGES else _SEGMENT).fullmatch(info.base_name)
            if match and info.is_file:
                changed = began = info.mtime_ns / 1e9
                if kind != IMAGES:
                    began = datetime.strptime(match[1], _TIME).replace(tzinfo=UTC).timestamp()
                found.append(LogFile(self.root / kind / info.base_name, info.size, began, changed))
        return sorted(found, key=lambda file: file.began)


class Segment:
    """One file of lines, while it is being written."""

    def __init__(self, folder: LogFolder, kind: str) -> None:
        self._folder, self._writer = folder, secrets.token_hex(4)
        self.began = time.time()
        name = f"{datetime.fromtimestamp(self.began, UTC):{_TIME}}-{self._writer}.jsonl"
        self.location = folder.root / kind / name
        self.line_bytes = self.image_bytes = 0
        self._in_bucket, self._uploaded = b"", set[str]()
        self._may_be_torn = False

    def append(self, lines: bytes) -> None:
        """A bucket cannot append, so there the segment is written again whole."""
        if self.location.scheme:
            self.location.write(self._in_bucket + lines)
            self._in_bucket += lines
        else:
            with self._local(self.location).open("ab") as file:
                # A full disk may have left half a line, which must not spoil the next one.
                start, self._may_be_torn = b"\n" * (self._may_be_torn and file.tell() > 0), True
                file.write(start + lines)
            self._may_be_torn = False
        self.line_bytes += len(lines)

    def keep_image(self, name: str, data: bytes) -> None:
        """Store it, or mark it as used, so that it is deleted after the segments that show it."""
        image = self._folder.image(name)
        if image.scheme:
            if name not in self._uploaded:
                image.write(data)
                self._uploaded.add(name)
                self.image_bytes += len(data)
            return
        path, now = self._local(image), (time.time_ns(),) * 2
        with suppress(FileNotFoundError):
            os.utime(path, ns=now)
            return
        draft = path.with_name(f"{name}.{self._writer}")
        try:
            draft.write_bytes(data)
            os.utime(draft, ns=now)  # A file system's own clock lags behind `began`.
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self.image_bytes += len(data)

    def _local(self, file: Location) -> Path:
        if not (path := Path(file.path)).parent.is_dir():
            self._folder.create()
            path.parent.mkdir(exist_ok=True)
        return path
