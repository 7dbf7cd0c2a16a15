"""Deciding when a task is learned again, and from which lines of the log."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from cfr_ray.config.settings import Settings
from cfr_ray.data.call_text import OPENING
from cfr_ray.heads.training_labels import is_label
from cfr_ray.registry.manifest import Domain
from cfr_ray.serving.jobs.records import Job, Lesson
from cfr_ray.serving.lessons.log_index import Answered, Said, prompt_of, short_answer

Kind = Literal["head", "lora"]
Outdated = Mapping[str | None, float]
"""By answer, the time before which the teacher's no longer holds. None stands for all answers."""
_MOST_ROWS, _MOST_CORRECTIONS, _ROWS_TO_CHECK_ON = 10_000, 100, 100
_MOST_DOUBLINGS = 4
_LABELS, _UNSEEN_LABELS, _UNSEEN_TEXTS = 0.8, 0.7, 0.1


@dataclass(frozen=True)
class Pace:
    """How many new rows start a job."""

    fewest_for_a_head: int = 100
    most_for_a_head: int = 300
    fewest_for_a_lora: int = 500

    def rows(self, kind: Kind, learned: int) -> int:
        """A larger expert gains less from each row, so it waits for more."""
        if kind == "lora":
            return max(self.fewest_for_a_lora, min(learned // 2, _MOST_ROWS // 2))
        return min(self.most_for_a_head, max(self.fewest_for_a_head, learned // 4))


@dataclass(frozen=True)
class Plan:
    """What one job learns."""

    kind: Kind
    lesson: Lesson
    answers: Sequence[Answered]
    """The rows to learn or, beside corrections, those on which to see what these break."""
    corrections: Sequence[Said] = ()
    dropped: Sequence[Answered] = ()
    replaces: bool = False


@dataclass(frozen=True)
class Task:
    """All that is known of a task. Its lines are those since it was last forgotten."""

    name: str
    domain: Domain | None
    settings: Settings
    answers: Sequence[Answered]
    feedback: Sequence[Said]
    outdated: Outdated
    jobs: Sequence[Job]
    """Those that the server made for it, the oldest first. All have ended."""

    def plan(self, pace: Pace) -> Plan | None:
        """Return the job that is due, if any. Corrections go first, and wait for no other row."""
        return self._corrections() or self._new_rows(pace)

    def _corrections(self) -> Plan | None:
        tried = [lesson.logged[1] for lesson, _ in self._lessons(corrects=True)]
        since = max([self._learned_until(corrects=True), *tried])
        said = [each for each in self._said.values() if self._corrects(each)]
        new = [each for each in said if each.feedback.time > since][:_MOST_CORRECTIONS]
        checks = [*{each.prompt: each for each in self._standing}.values()][-_ROWS_TO_CHECK_ON:]
        if not (self.domain and new and (checks or self.domain.tests)):
            return None
        lesson = Lesson(logged=(new[0].feedback.time, new[-1].feedback.time), corrects=True)
        return Plan(self._kind_of(self.domain), lesson, checks, new, self._dropped)

    def _new_rows(self, pace: Pace) -> Plan | None:
        until = self._learned_until(corrects=False)
        known = {each.prompt for each in self._standing if each.time <= until}
        latest = {each.prompt: each for each in self._standing if each.prompt not in known}
        rows = sorted(latest.values())[-_MOST_ROWS:]
        if not rows or (kind := self._kind_for(rows)) is None:
            return None
        if kind == "head":
            rows = _for_a_head(rows, [each.answer for each in self._standing])
        lessons = self._lessons(corrects=False)
        last = lessons[-1][0] if lessons else None
        wanted = pace.rows(kind, self.domain.rows if self.domain else 0)
        changes = repr(sorted(self.outdated.items(), key=str))
        digest = hashlib.sha256(changes.encode()).hexdigest()[:12] if self.outdated else ""
        if last and last.outdated != digest:
            wanted = pace.rows(kind, 0) // 2
        else:
            # A job that failed is tried again only with more rows, and less and less often.
            statuses = [job.status for _, job in lessons[::-1]]
            failures = [*statuses, "succeeded"].index("succeeded")
            wanted *= 2 ** min(max(0, failures - 1), _MOST_DOUBLINGS)
        untried = sum(not last or each.time > last.logged[1] for each in rows)
        if untried < min(wanted, _MOST_ROWS // 2):
            return None
        lesson = Lesson(logged=(rows[0].time, rows[-1].time), outdated=digest)
        return Plan(kind, lesson, rows, dropped=self._dropped, replaces=self._is_all_outdated)

    @cached_property
    def _said(self) -> dict[bytes, Said]:
        """By prompt, the latest feedback that finds fault or gives an answer, the oldest first."""
        found: dict[bytes, Said] = {}
        for each in sorted(self.feedback, key=lambda each: each.feedback.time):
            prompt, said = prompt_of(each.request), each.feedback
            is_rejected = said.good is False and each.request.via == "teacher"
            if said.answer or self._moves(each) or (is_rejected and prompt not in found):
                found.pop(prompt, None)
                found[prompt] = each
        return found

    def _moves(self, said: Said) -> bool:
        """Whether a person gave the request to another domain, which the inbox then deals with."""
        return said.feedback.expert not in (
            None,
            self.name,
            *(self.domain.parts if self.domain else ()),
        )

    def _corrects(self, said: Said) -> bool:
        return bool(said.feedback.answer) and not self._moves(said)

    @cached_property
    def _standing(self) -> list[Answered]:
        """The answers that neither a person nor the teacher has taken back, the oldest first."""
        limits = {short_answer(a): time for a, time in self.outdated.items() if a is not None}
        every = self.outdated.get(None, 0)
        return sorted(
            each
            for each in self.answers
            if each.time >= max(every, limits.get(each.answer, 0)) and each.prompt not in self._said
        )

    @cached_property
    def _dropped(self) -> list[Answered]:
        """The answers that a head may have learned, and that no longer stand."""
        if self.domain is None or self.domain.is_trained:
            return []
        until = self._learned_until(corrects=False)
        kept = {(each.prompt, each.answer) for each in self._standing}
        kept |= {(p, short_answer(each.feedback.answer or "")) for p, each in self._said.items()}
        learned = {(each.prompt, each.answer): each for each in self.answers if each.time <= until}
        return [each for key, each in learned.items() if key not in kept]

    @property
    def _is_all_outdated(self) -> bool:
        """Whether a LoRA, which cannot lose single rows, has only the teacher's, and stale ones."""
        if self.domain is None or not self.domain.is_trained:
            return False
        spans = [None if each.corrections else each.logged for each in self.domain.trainings]
        return all(spans) and any(s and s[0] < self.outdated.get(None, 0) for s in spans)

    def _learned_until(self, *, corrects: bool) -> float:
        trainings = self.domain.trainings if self.domain else ()
        own = (each for each in trainings if bool(each.corrections) == corrects)
        return max((each.logged[1] for each in own if each.logged), default=0)

    def _lessons(self, *, corrects: bool) -> list[tuple[Lesson, Job]]:
        pairs = ((job.request.lesson, job) for job in self.jobs)
        return [(lesson, job) for lesson, job in pairs if lesson and lesson.corrects == corrects]

    def _kind_of(self, domain: Domain) -> Kind:
        return "head" if domain.by_head and self.settings.spec.has_heads else "lora"

    def _kind_for(self, rows: Sequence[Answered]) -> Kind | None:
        """Return None while the rows suit no expert that the settings allow."""
        if self.domain:
            return self._kind_of(self.domain)
        counts = Counter(each.answer for each in rows)
        asked = self.settings.domains.get(f"{self.name}.expert.kind", self.settings.expert.kind)
        if asked != "lora" and _suit_a_head(counts):
            return "head" if len({each.answer for each in _for_a_head(rows, ())}) > 1 else None
        return None if asked == "head" else "lora"


def _suit_a_head(counts: Counter[str]) -> bool:
    """The share of answers seen once estimates the chance of a new one (Good and Turing)."""
    rows, unseen = counts.total(), sum(count == 1 for count in counts.values())
    labels = sum(
        count for answer, count in counts.items() if is_label(answer) or answer.isdecimal()
    )
    most = _UNSEEN_LABELS if labels >= _LABELS * rows else _UNSEEN_TEXTS
    return unseen <= most * rows and not any(OPENING in answer for answer in counts)


def _for_a_head(rows: Sequence[Answered], answers: Sequence[str]) -> list[Answered]:
    """Leave out tool calls, and a text that is given once, which would become a label."""
    counts = Counter(answers or (each.answer for each in rows))
    return [
        each
        for each in rows
        if OPENING not in each.answer and (is_label(each.answer) or counts[each.answer] > 1)
    ]
