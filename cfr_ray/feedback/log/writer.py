"""The thread that writes the log, so that no request waits for a disk."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from cfr_ray.feedback.log.erasures import Erasures
from cfr_ray.feedback.log.folder import SEGMENT_SECONDS, LogFolder, Segment
from cfr_ray.feedback.log.pruning import prune

logger = logging.getLogger("ray.serve")
MAX_WAITING_BYTES = 256 * 2**20
_BYTES_A_JOB = 8192
"""About what a waiting request holds beside its text and images."""
_SEGMENT_BYTES, _SEGMENTS = 2**20, 20
"""A segment's most bytes of lines. With its images, it is also only a part of the log's bounds."""
_STALL_SECONDS, _PRUNE_SECONDS = 5, 600
_PAUSE_ON_DISK, _PAUSE_IN_BUCKET = 0.05, 1.0
"""Seconds between writes, in which lines gather."""
_BEHIND = "The log's storage is too slow, so requests may be missing from it."

Content = tuple[bytes, dict[str, bytes]]
"""Lines, and the images that they name."""


@dataclass(frozen=True)
class _Job:
    kind: str
    make: Callable[[], Content]
    size: int
    is_written: Future[bool] = field(default_factory=Future)


class LogWriter:
    def __init__(self, folder: LogFolder, days: float, gb: float) -> None:
        self.folder, self._seconds, self._most_bytes = folder, days * 86400, gb * 1e9
        self.dropped = 0
        """Requests and feedback that could not be written."""
        self.erasures = Erasures(folder)
        """Up to date whenever a job's `make` runs."""
        self._jobs, self._held = deque[_Job](), 0
        self._last: Future[bool] | None = None
        self._lock, self._wake, self._closing = threading.Lock(), threading.Event(), False
        self._segments: dict[str, Segment] = {}
        self._size = self._added = 0
        """The log's bytes when it was last listed, and those that this writer has added since."""
        self._pruned_at = self._oldest = 0.0
        self._busy_since: float | None = None
        self._faults: dict[str, str] = {}
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def problems(self) -> list[str]:
        """They are public, so they hold no address or path."""
        since = self._busy_since
        is_stalled = since is not None and time.monotonic() - since > _STALL_SECONDS
        return [*self._faults.copy().values(), *[_BEHIND] * is_stalled]

    @property
    def oldest(self) -> float:
        """Requests from before this time have been deleted, or are about to be."""
        return max(self._oldest, time.time() - self._seconds)

    def add(self, kind: str, make: Callable[[], Content], size: int) -> Future[bool]:
        """It never waits or raises. `make` runs on the thread, and holds `size` bytes till then."""
        job = _Job(kind, make, size + _BYTES_A_JOB)
        with self._lock:
            if self._held + job.size > MAX_WAITING_BYTES:
                self.dropped += 1
                self._faults["queue"] = _BEHIND
                job.is_written.set_result(False)
            else:
                self._held += job.size
                self._jobs.append(job)
                self._last = job.is_written
        self._wake.set()
        return job.is_written

    def flush(self, seconds: float) -> None:
        """Wait for the jobs so far, for at most this long."""
        if self._last:
            wait([self._last], seconds)

    def close(self, seconds: float = 10) -> None:
        """Write what is waiting, if that takes no longer than this."""
        self._closing = True
        self._wake.set()
        self._thread.join(seconds)

    def _run(self) -> None:
        self._attempt("written", self.folder.create)
        interval = min(_PRUNE_SECONDS, self._seconds / _SEGMENTS)
        while self._jobs or not self._closing:
            self._wake.clear()
            has_emptied = not self._jobs or self._write_some()
            # Other writers add to the log too, so it is also listed well before it seems full.
            room = min(self._most_bytes - self._size, self._most_bytes / _SEGMENTS)
            if self._added > room or time.time() - self._pruned_at >= interval:
                self._attempt("pruned", self._prune)
            self._busy_since = None
            if has_emptied and not self._closing:
                self._faults.pop("queue", None)
                time.sleep(_PAUSE_IN_BUCKET if self.folder.root.scheme else _PAUSE_ON_DISK)
                self._wake.wait(0 if self._jobs else interval)

    def _write_some(self) -> bool:
        """Write as many jobs as fit their segments. Return whether that was all that waited."""
        taken, waiting = list[_Job](), len(self._jobs)

        @self.folder.writing()
        def write() -> None:
            lines: dict[Segment, bytearray] = {}
            segments = dict[str, Segment]()
            while len(taken) < waiting:
                taken.append(job := self._jobs.popleft())
                # In a bucket, an open segment would be written again with its erased lines.
                if len(taken) == 1 and self.erasures.refresh():
                    self._segments = {}
                segment = segments[job.kind] = segments.get(job.kind) or self._segment(job.kind)
                (text, images), before = job.make(), segment.image_bytes
                for name, data in images.items():
                    segment.keep_image(name, data)
                lines.setdefault(segment, bytearray()).extend(text)
                self._added += len(text) + segment.image_bytes - before
                if not self._has_room(segment, len(lines[segment])):
                    break
            for segment, gathered in lines.items():
                segment.append(bytes(gathered))

        is_written = self._attempt("written", write)
        with self._lock:
            self._held -= sum(job.size for job in taken)
            self.dropped += 0 if is_written else len(taken)
        for job in taken:
            job.is_written.set_result(is_written)
        return len(taken) == waiting

    def _segment(self, kind: str) -> Segment:
        segment = self._segments.get(kind)
        if segment is None or not self._has_room(segment, 0):
            segment = self._segments[kind] = Segment(self.folder, kind)
        return segment

    def _has_room(self, segment: Segment, unwritten: int) -> bool:
        lines = segment.line_bytes + unwritten
        return (
            lines < _SEGMENT_BYTES
            and lines + segment.image_bytes < self._most_bytes / _SEGMENTS
            and time.time() - segment.began < min(SEGMENT_SECONDS, self._seconds / _SEGMENTS)
        )

    def _prune(self) -> None:
        self._pruned_at, self._size, self._added = time.time(), 0, 0
        pruned = prune(self.folder, self._seconds, self._most_bytes)
        self._size, self._oldest = pruned.size, pruned.oldest or self._oldest
        open_ones = self._segments.items()
        self._segments = {k: each for k, each in open_ones if each.location not in pruned.deleted}

    def _attempt(self, what: str, action: Callable[[], None]) -> bool:
        """A fault stands until the same action has worked."""
        self._busy_since = time.monotonic()
        try:
            action()
        except Exception as error:
            number = getattr(error, "errno", None)
            fault = f"The log cannot be {what}{f': {os.strerror(number)}' if number else ''}."
            if self._faults.get(what) != fault:
                logger.warning("The log in %s cannot be %s: %s", self.folder.root, what, error)
            self._faults[what] = fault
            return False
        self._faults.pop(what, None)
        return True
