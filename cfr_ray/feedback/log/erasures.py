"""The notes by which erasing a person tells the log's writers what they must no longer write.

A server may still hold some of that person's requests, and feedback on them may come later.
A note has only hashes, and is pruned with the rest of the log.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress

from cfr_ray.data.location import Location
from cfr_ray.feedback.log.folder import ERASED, LogFolder, Segment


def note_erasure(folder: LogFolder, users: Iterable[str], ids: Iterable[str], time: float) -> None:
    """`users` are hashes as the log has them, and `ids` are those of replies."""
    note = {"time": time, "users": [*map(_hidden, users)], "ids": [*map(_hidden, ids)]}
    Segment(folder, ERASED).location.write_whole(json.dumps(note).encode() + b"\n")


class Erasures:
    """The notes, as one writer knows them."""

    def __init__(self, folder: LogFolder) -> None:
        self._folder, self._read = folder, set[Location]()
        self._users: dict[str, float] = {}
        self._ids: set[str] = set()

    def refresh(self) -> bool:
        """Read the notes that are new, and return whether there were any."""
        new = [file for file in self._folder.files(ERASED) if file.location not in self._read]
        for file in new:
            with suppress(FileNotFoundError, ValueError):
                note = json.loads(file.location.read())
                self._users |= dict.fromkeys(note["users"], note["time"])
                self._ids.update(note["ids"])
            self._read.add(file.location)
        return bool(new)

    def covers_request(self, reply: str, user: str, arrived: float) -> bool:
        """Return whether it arrived before its user was erased. If so, its feedback is covered."""
        is_erased = arrived <= self._users.get(_hidden(user), 0)
        if is_erased:
            self._ids.add(_hidden(reply))
        return is_erased

    def covers_feedback(self, reply: str) -> bool:
        return _hidden(reply) in self._ids


def _hidden(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
