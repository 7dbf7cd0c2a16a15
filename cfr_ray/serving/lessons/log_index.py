"""Where a log has the teacher's answers and people's feedback. It reads only what is new."""

import hashlib
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cfr_ray.data.call_text import OPENING, spelled
from cfr_ray.data.labels import key_of
from cfr_ray.data.location import Location
from cfr_ray.data.sample import ToolCall, Turn
from cfr_ray.errors import DataError
from cfr_ray.feedback.inbox.cases import merged_feedback
from cfr_ray.feedback.log.folder import FEEDBACK, REQUESTS, LogFolder
from cfr_ray.feedback.log.lines import Feedback, Line, LoggedRequest
from cfr_ray.feedback.log.reading import find_request, parse_line
from cfr_ray.feedback.log.reply_id import read_id

_REFUSAL = re.compile(
    r"((I['’]m|I am) sorry|Sorry|I apologi[sz]e)?[,. ]*(but )?"
    r"I (can['’]t|cannot|won['’]t|am unable to|am not able to) (help|assist|comply|provide)\b"
)
_LONGEST_KEPT, _OVERLAP = 200, 2048


class Answered(NamedTuple):
    """An answer of the teacher that may be learned."""

    time: float
    id: str
    prompt: bytes
    answer: str
    """As `short_answer` gives it."""
    file: Location


class Said(NamedTuple):
    """What a person said of a reply to one of a task's requests."""

    feedback: Feedback
    request: LoggedRequest


@dataclass
class _File:
    read: int = 0
    """How many of its bytes have been read."""
    ending: int = hash(b"")
    """A hash of the last of those, which differs once an erasure has rewritten the file."""
    answers: dict[str, list[Answered]] = field(default_factory=dict)
    """By task."""
    feedback: list[Feedback] = field(default_factory=list)


class LogIndex:
    """It holds a few words for each answer, and the whole of only the requests with feedback."""

    def __init__(self, folder: LogFolder, agent: str) -> None:
        self.folder, self._agent = folder, agent
        self._files: dict[str, dict[Location, _File]] = {REQUESTS: {}, FEEDBACK: {}}
        self._feedback: dict[tuple[str, int], Feedback] = {}
        self._discussed: dict[tuple[str, int], LoggedRequest | None] = {}

    def refresh(self) -> bool:
        """Read the new lines, and return whether any was feedback or an answer of the teacher."""
        has_news = False
        for _, file, line in self._new_lines(FEEDBACK):
            if isinstance(line, Feedback):
                file.feedback.append(line)
                has_news = True
        said = [line for file in self._files[FEEDBACK].values() for line in file.feedback]
        if has_news or self._feedback:
            self._feedback = merged_feedback(sorted(said, key=lambda line: line.time))
        self._discussed = {k: each for k, each in self._discussed.items() if k in self._feedback}
        for location, file, line in self._new_lines(REQUESTS):
            if isinstance(line, LoggedRequest):
                has_news |= self._add(line, location, file)
        for key in self._feedback.keys() - self._discussed.keys():
            reply = read_id(key[0], self._agent)
            self._discussed[key] = find_request(self.folder, *key, reply.time) if reply else None
        return has_news

    def answers(self) -> dict[str, list[Answered]]:
        """Return the teacher's answers by task, in no order."""
        found: dict[str, list[Answered]] = {}
        for file in self._files[REQUESTS].values():
            for task, answers in file.answers.items():
                found.setdefault(task, []).extend(answers)
        return found

    def feedback(self) -> dict[str, list[Said]]:
        """Return the feedback that stands by task, in no order."""
        found: dict[str, list[Said]] = {}
        for key, request in self._discussed.items():
            if request and request.turns and request.takeover and request.takeover.task:
                found.setdefault(request.takeover.task, []).append(
                    Said(self._feedback[key], request)
                )
        return found

    def requests(self, answers: Collection[Answered]) -> Iterator[LoggedRequest]:
        """Read the lines of these answers, but for any that were erased or pruned meanwhile."""
        wanted = {each.id for each in answers}
        for location in sorted({each.file for each in answers}, key=str):
            with suppress(FileNotFoundError):
                for line in self._parsed(location.read().split(b"\n"), location):
                    if isinstance(line, LoggedRequest) and line.id in wanted and not line.index:
                        yield line

    def _add(self, line: LoggedRequest, location: Location, file: _File) -> bool:
        if is_discussed := (key := (line.id, line.index)) in self._feedback:
            self._discussed[key] = line
        task, answer = line.takeover and line.takeover.task, teachers_answer(line)
        if not (task and answer):
            return is_discussed
        found = Answered(line.time, line.id, prompt_of(line), short_answer(answer), location)
        file.answers.setdefault(task, []).append(found)
        return True

    def _new_lines(self, kind: str) -> Iterator[tuple[Location, _File, Line]]:
        known, listed = self._files[kind], self.folder.files(kind)
        for location in known.keys() - {each.location for each in listed}:
            del known[location]
        for each in listed:
            file = known.setdefault(each.location, _File())
            if each.size == file.read:
                continue
            with suppress(FileNotFoundError):
                start = max(0, file.read - _OVERLAP)
                content, overlap = _read_from(each.location, start), file.read - start
                if hash(content[:overlap]) != file.ending:
                    file = known[each.location] = _File()
                    content, start, overlap = each.location.read(), 0, 0
                end = max(overlap, content.rfind(b"\n") + 1)  # The last line may be half written.
                lines = list(self._parsed(content[overlap:end].split(b"\n"), each.location))
                file.read, file.ending = start + end, hash(content[max(0, end - _OVERLAP) : end])
                yield from ((each.location, file, line) for line in lines)

    def _parsed(self, texts: Iterable[bytes], location: Location) -> Iterator[Line]:
        lines = (parse_line(text, location.name) for text in texts if text)
        return (line for line in lines if line and line.agent == self._agent)


def teachers_answer(line: LoggedRequest) -> str | None:
    """Return the teacher's answer with its tool calls, unless it was cut off or is a refusal."""
    if line.via != "teacher" or line.index or line.finish_reason not in ("stop", "tool_calls"):
        return None
    text = line.answer.strip()
    if not line.calls:
        return None if _REFUSAL.match(text) else text or None
    calls = [ToolCall(call.name, call.arguments) for call in line.calls]
    try:
        return spelled(Turn.of("assistant", [text.partition(OPENING)[0].strip()], calls))
    except DataError:
        return None


def prompt_of(line: LoggedRequest) -> bytes:
    """Return a digest that is equal for requests which ask the same."""
    turns = [(t.role, t.parts, [(c.name, c.arguments) for c in t.calls]) for t in line.turns]
    return hashlib.sha256(repr((turns, line.images, line.tools)).encode()).digest()[:12]


def short_answer(answer: str) -> str:
    """Return what is equal for equal answers. A long one keeps its start, which shows its kind."""
    if len(answer) <= _LONGEST_KEPT:
        return sys.intern(key_of(answer))
    start = OPENING if OPENING in answer else answer[:1]
    return f"{start}\n{hashlib.sha256(answer.encode()).hexdigest()[:16]}"


def _read_from(location: Location, start: int) -> bytes:
    system, path = location.resolved
    with system.open_input_file(path) as file:
        file.seek(min(start, file.size()))
        content: bytes = file.read()
    return content
