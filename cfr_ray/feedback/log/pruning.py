"""Keeping the log within its days and its size. Several writers may do so at once."""

import time
from contextlib import suppress
from dataclasses import dataclass

from cfr_ray.data.location import Location
from cfr_ray.feedback.log.folder import ERASED, FEEDBACK, IMAGES, REQUESTS, LogFolder

_LEFT_AFTER_PRUNING = 0.9
"""The share of its size to which a full log is cut, so that the next line does not fill it."""


@dataclass(frozen=True)
class Pruned:
    size: int
    deleted: set[Location]
    oldest: float | None
    """If requests were deleted: when the oldest that are left began."""


def prune(folder: LogFolder, seconds: float, most_bytes: float) -> Pruned:
    """Delete whole files, the oldest first."""
    now, requests = time.time(), folder.files(REQUESTS)
    # Feedback is about earlier requests, so by its last line it outlasts them all.
    ages = {file: file.changed for file in (*folder.files(FEEDBACK), *folder.files(ERASED))}
    ages |= {file: file.began for file in (*requests, *folder.files(IMAGES))}
    gone = {file for file in ages if file.began < now - seconds}
    size = sum(file.size for file in ages.keys() - gone)
    if size > most_bytes:
        for file in sorted(ages.keys() - gone, key=ages.__getitem__):
            if size <= _LEFT_AFTER_PRUNING * most_bytes:
                break
            gone.add(file)
            size -= file.size
    for file in gone:
        with suppress(FileNotFoundError):
            file.location.delete_file()
    oldest = next((file.began for file in requests if file not in gone), now)
    deleted = {file.location for file in gone}
    return Pruned(size, deleted, None if gone.isdisjoint(requests) else oldest)
