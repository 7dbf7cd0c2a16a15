"""Finding one person's part of a log, and deleting it while servers may be writing."""

import json
import os
import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from cfr_ray.data.location import Location
from cfr_ray.feedback.log.erasures import note_erasure
from cfr_ray.feedback.log.folder import FEEDBACK, IMAGES, REQUESTS, LogFile, LogFolder
from cfr_ray.feedback.log.lines import IMAGE_NAME, Feedback, LoggedRequest
from cfr_ray.feedback.log.reading import parse_line

SETTLE_SECONDS = 10.0
"""A bucket has no lock, so erasing waits this long for any write that has already begun."""
_IMAGE = re.compile(IMAGE_NAME.encode())


@dataclass
class _Scanned:
    """What one segment of requests holds."""

    size: int
    own_lines: list[bytes] = field(default_factory=list)
    own_ids: set[str] = field(default_factory=set)
    others_images: set[bytes] = field(default_factory=set)
    askers: set[tuple[str, str]] = field(default_factory=set)
    """The agent and the secret's id of each request that has a `user`."""


@dataclass(frozen=True)
class Deleted:
    requests: int
    images: int
    feedback: int


class PersonInLog:
    """`users` are the hashes that the person may have in the log."""

    def __init__(self, folder: LogFolder, agent: str, users: Collection[str]) -> None:
        self._folder, self._agent, self._users = folder, agent, users
        self._segments: dict[Location, _Scanned] = {}
        self._scan()

    @property
    def askers(self) -> set[tuple[str, str]]:
        """The agent and the secret's id behind anyone's requests."""
        return {pair for segment in self._segments.values() for pair in segment.askers}

    def requests(self) -> list[LoggedRequest]:
        """Return the person's requests, oldest first."""
        lines = (
            parse_line(text, location.name)
            for location, segment in self._segments.items()
            for text in segment.own_lines
        )
        return [line for line in lines if isinstance(line, LoggedRequest)]

    def feedback(self) -> list[Feedback]:
        """Return the feedback on the person's requests, oldest first."""
        ids, found = self._ids, []
        for file in self._folder.files(FEEDBACK):
            lines = (parse_line(text, file.location.name) for text in _lines(file))
            found += [line for line in lines if isinstance(line, Feedback) and line.id in ids]
        return sorted(found, key=lambda line: line.time)

    def delete(self) -> Deleted:
        """Delete the requests last, so that a second run finds whatever a crash has left."""
        note_erasure(self._folder, self._users, noted := self._ids, began := time.time())
        if self._folder.root.scheme:
            time.sleep(SETTLE_SECONDS)
        with self._folder.erasing():
            self._scan()
            if late := self._ids - noted:
                note_erasure(self._folder, self._users, late, began)
            ids = self._ids
            feedback = sum(_delete_feedback(file, ids) for file in self._folder.files(FEEDBACK))
            images = self._delete_images()
            for file in self._folder.files(REQUESTS):
                if (segment := self._segments.get(file.location)) and segment.own_lines:
                    own = set(segment.own_lines)
                    _rewrite(file, [line for line in _lines(file) if line not in own])
        own_lines = (line for segment in self._segments.values() for line in segment.own_lines)
        requests = sum(_fields(line).get("kind") != "comparison" for line in own_lines)
        return Deleted(requests, images, feedback)

    @property
    def _ids(self) -> set[str]:
        return {reply for segment in self._segments.values() for reply in segment.own_ids}

    def _scan(self) -> None:
        """Read the segments that are new or have changed since the last scan."""
        known, self._segments = self._segments, {}
        for file in self._folder.files(REQUESTS):
            segment = known.get(file.location)
            is_current = segment and segment.size == file.size
            self._segments[file.location] = segment if segment and is_current else self._read(file)

    def _read(self, file: LogFile) -> _Scanned:
        segment = _Scanned(file.size)
        for line in _lines(file):
            fields = _fields(line)
            agent, user = fields.get("agent", ""), fields.get("user")
            if user:
                segment.askers.add((agent, user.partition(".")[0]))
            if agent == self._agent and user in self._users:
                segment.own_lines.append(line)
                segment.own_ids.add(fields["id"])
            else:
                segment.others_images.update(_IMAGE.findall(line))
        return segment

    def _delete_images(self) -> int:
        segments = self._segments.values()
        own = {
            name for each in segments for line in each.own_lines for name in _IMAGE.findall(line)
        }
        doomed = {name.decode() for name in own.difference(*(s.others_images for s in segments))}
        # A half-written copy has the image's name and one more suffix.
        files = [
            file.location
            for file in self._folder.files(IMAGES)
            if file.location.name in doomed or file.location.stem in doomed
        ]
        for file in files:
            with suppress(FileNotFoundError):
                file.delete_file()
        return len(files)


def _delete_feedback(file: LogFile, ids: set[str]) -> int:
    """Delete the lines about these replies, and return how many there were."""
    lines, kept = _lines(file), []
    for line in lines:
        fields = _fields(line)
        if fields.get("id") in ids:
            continue
        rows = fields.get("rows", [])
        if len(others := [row for row in rows if ids.isdisjoint(row[:1])]) < len(rows):
            line = json.dumps(fields | {"rows": others}).encode()
        kept.append(line)
    if kept != lines:
        _rewrite(file, kept)
    return len(lines) - len(kept)


def _fields(line: bytes) -> dict[str, Any]:
    """Return as much as can be read, since a full disk may have cut the line short."""
    try:
        fields = from_json(line, allow_partial=True)
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _lines(file: LogFile) -> list[bytes]:
    """It has none if it was pruned meanwhile."""
    try:
        return [line for line in file.location.read().split(b"\n") if line.strip()]
    except FileNotFoundError:
        return []


def _rewrite(file: LogFile, lines: list[bytes]) -> None:
    content = b"".join(line + b"\n" for line in lines)
    if file.location.scheme:
        file.location.write(content)
        return
    path = Path(file.location.path)
    draft = path.with_name(f".{path.name}")
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):  # It was pruned meanwhile.
            was = path.stat()
            draft.chmod(was.st_mode)
            with suppress(PermissionError):  # Its server must still be able to append.
                os.chown(draft, was.st_uid, was.st_gid)
            os.utime(draft, ns=(was.st_atime_ns, was.st_mtime_ns))  # Pruning goes by this time.
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
