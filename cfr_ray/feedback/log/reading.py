"""Reading a log, which servers may be writing and pruning meanwhile."""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from cfr_ray.errors import NotFoundError, StorageError
from cfr_ray.feedback.log.folder import FEEDBACK, REQUESTS, SEGMENT_SECONDS, LogFile, LogFolder
from cfr_ray.feedback.log.lines import (
    FORMAT,
    TEACHER_FORMAT,
    AnyLine,
    Comparison,
    Feedback,
    Line,
    LoggedRequest,
    Written,
)
from cfr_ray.feedback.log.reply_id import read_id

MOST_REQUESTS, MOST_BYTES = 20_000, 256 * 2**20
"""Beyond the newest requests, only those with feedback are read."""
_LINE = TypeAdapter[Line](AnyLine)


@dataclass
class Log:
    requests: list[LoggedRequest] = field(default_factory=list)
    """All of the newest ones, newest first."""
    older: list[LoggedRequest] = field(default_factory=list)
    """The others that have feedback."""
    feedback: list[Feedback] = field(default_factory=list)
    """Oldest first, like `written`."""
    written: list[Written] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_log(folder: LogFolder, agent: str, models: str, since: float = 0) -> Log:
    """One agent's part of the log, from the time `since`."""
    try:
        if not folder.exists():
            raise NotFoundError(f"{folder.root} is not a log. Give the DIR of `serve --log DIR`.")
        return _Reader(folder, agent, models, since).read()
    except OSError as error:
        raise StorageError(f"{folder.root} cannot be read ({error}).") from None


def find_request(folder: LogFolder, reply: str, index: int, asked: float) -> LoggedRequest | None:
    """Return the request behind one reply, whose id was made at the time `asked`."""
    for file in folder.files(REQUESTS):
        # A minute's allowance is for a storage whose clock differs from the server's.
        if file.changed + 60 < asked or file.began > asked + SEGMENT_SECONDS:
            continue
        with suppress(FileNotFoundError):
            for text in file.location.read().split(b"\n"):
                line = parse_line(text, file.location.name) if reply.encode() in text else None
                if isinstance(line, LoggedRequest) and (line.id, line.index) == (reply, index):
                    return line
    return None


class _Reader:
    def __init__(self, folder: LogFolder, agent: str, models: str, since: float) -> None:
        self._folder, self._agent, self._models, self._since = folder, agent, models, since
        self._log, self._damaged, self._others = Log(), list[str](), Counter[str]()

    def read(self) -> Log:
        log = self._log
        said = [line for file in self._files(FEEDBACK) for line in self._lines(file)]
        for line in sorted(said, key=lambda line: line.time):
            if isinstance(line, Written):
                log.written.append(line)
            elif isinstance(line, Feedback) and self._asked_at(line) + 1 >= self._since:
                log.feedback.append(line)
        self._read_requests()
        if self._damaged:
            log.warnings.append(
                f"Left out {len(self._damaged):,} lines that are cut short or damaged, such as "
                f"{self._damaged[0]}."
            )
        for other, count in self._others.items():
            advice = f"Pass --agent {other}." if other != self._agent else "It had other models."
            log.warnings.append(f"Left out {count:,} requests to another agent, {other}. {advice}")
        return log

    def _read_requests(self) -> None:
        log, size, is_cut = self._log, 0, False
        wanted = {feedback.id for feedback in log.feedback}
        times = sorted(map(self._asked_at, log.feedback))
        comparisons: dict[str, Comparison] = {}
        for file in reversed(self._files(REQUESTS)):
            is_cut = len(log.requests) >= MOST_REQUESTS or size >= MOST_BYTES
            # A reply's id is made when its stream begins, and its line when that ends.
            at = bisect_left(times, file.began - SEGMENT_SECONDS)
            if is_cut and (at == len(times) or times[at] > file.began + SEGMENT_SECONDS):
                continue
            size += file.size
            for line in self._lines(file):
                if isinstance(line, Comparison):
                    comparisons[line.id] = line
                elif isinstance(line, LoggedRequest) and line.time >= self._since:
                    if not is_cut:
                        log.requests.append(line)
                    elif line.id in wanted:
                        log.older.append(line)
        for requests in (log.requests, log.older):
            requests[:] = (_compared(each, comparisons.get(each.id)) for each in requests)
        log.requests.sort(key=lambda request: -request.time)
        if is_cut:
            log.warnings.append(
                f"Read the newest {len(log.requests):,} requests, and of the older ones only "
                "those with feedback."
            )

    def _asked_at(self, feedback: Feedback) -> float:
        reply = read_id(feedback.id, self._agent)
        return reply.time if reply else feedback.time

    def _files(self, kind: str) -> list[LogFile]:
        return [f for f in self._folder.files(kind) if f.began + 2 * SEGMENT_SECONDS >= self._since]

    def _lines(self, file: LogFile) -> Iterator[Line]:
        try:
            content = file.location.read()
        except FileNotFoundError:
            return
        for number, text in enumerate(content.split(b"\n"), 1):
            place = f"{file.location.parent.name}/{file.location.name} line {number}"
            if not text.strip():
                continue
            if (line := parse_line(text, place)) is None:
                self._damaged.append(place)
            elif line.agent == self._agent and getattr(line, "models", None) in (
                None,
                self._models,
            ):
                yield line
            elif isinstance(line, LoggedRequest):
                self._others[line.agent] += 1


def _compared(request: LoggedRequest, comparison: Comparison | None) -> LoggedRequest:
    if comparison is None or request.takeover is None:
        return request
    outcome = {"own": comparison.own, "agreed": comparison.agreed}
    return request.model_copy(update={"takeover": request.takeover.model_copy(update=outcome)})


def parse_line(text: bytes, place: str) -> Line | None:
    """Return None for a damaged line, and raise StorageError for one of a newer format."""
    line, number = None, FORMAT
    try:
        line = _LINE.validate_json(text)
        number = line.format
    except ValidationError:
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            number = int(json.loads(text)["format"])
    if number > TEACHER_FORMAT:
        raise StorageError(
            f"The log's {place} has format {number}, and this cfr-ray reads up to "
            f"{TEACHER_FORMAT}. Upgrade cfr-ray."
        )
    return line
