"""One task's counts: in all, over its latest requests, and period by period."""

from statistics import fmean
from typing import Literal

from pydantic import BaseModel

Outcome = Literal["here", "teacher", "audit", "unsure"]
"""Who answered: we did under the promise, the teacher did, the teacher did although we were sure,
or we did outside the promise, since the teacher had failed or could not be asked."""

LATEST = 200
"""How many requests, audits and token counts stand for the present."""
MAX_PERIODS = 180
_PERIOD_SECONDS = (5, 10, 30, 60, 120, 600, 1800, 3600, 7200, 21600, 43200, 86400)
"""Each divides the next, so that short periods add up to a longer one exactly."""


class Counts(BaseModel):
    here: int = 0
    teacher: int = 0
    audit: int = 0
    unsure: int = 0
    agreed: int = 0
    disagreed: int = 0
    agreed_weight: float = 0
    disagreed_weight: float = 0
    """An audit stands for 1 / (its chance of being audited) sure answers."""
    spent_prompt_tokens: int = 0
    spent_completion_tokens: int = 0
    saved_prompt_tokens: float = 0
    saved_completion_tokens: float = 0

    def add(self, other: "Counts") -> None:
        for name, value in other:
            if value:
                setattr(self, name, getattr(self, name) + value)


class TaskCounts(BaseModel):
    total: Counts = Counts()
    period_seconds: int = _PERIOD_SECONDS[0]
    periods: dict[int, Counts] = {}
    """By when each began, in seconds since 1970. A period with no request is left out."""
    latest_here: list[bool] = []
    latest_audits: list[tuple[bool, float]] = []
    """Whether each agreed, and its weight."""
    latest_usage: list[tuple[int, int]] = []
    """The prompt and completion tokens that the teacher reported."""

    @property
    def share_here(self) -> float | None:
        return fmean(self.latest_here) if self.latest_here else None

    @property
    def agreement(self) -> float | None:
        if not self.latest_audits:
            return None
        verdicts, weights = zip(*self.latest_audits, strict=True)
        return fmean(verdicts, weights)

    def answered(self, when: float, outcome: Outcome, usage: tuple[int, int] | None) -> None:
        """Count a request. Ours is taken to save the mean of the teacher's latest token counts."""
        counts = Counts(**{outcome: 1})
        if usage:
            counts.spent_prompt_tokens, counts.spent_completion_tokens = usage
            self.latest_usage = [*self.latest_usage, usage][-LATEST:]
        if outcome == "here" and self.latest_usage:
            prompts, completions = zip(*self.latest_usage, strict=True)
            counts.saved_prompt_tokens = fmean(prompts)
            counts.saved_completion_tokens = fmean(completions)
        self.latest_here = [*self.latest_here, outcome == "here"][-LATEST:]
        self._add(when, counts)

    def audited(self, when: float, agreed: bool, weight: float) -> None:
        self.latest_audits = [*self.latest_audits, (agreed, weight)][-LATEST:]
        if agreed:
            self._add(when, Counts(agreed=1, agreed_weight=weight))
        else:
            self._add(when, Counts(disagreed=1, disagreed_weight=weight))

    def _add(self, when: float, counts: Counts) -> None:
        self.total.add(counts)
        self._period_at(when).add(counts)
        while len(self.periods) > MAX_PERIODS:
            self._shorten()

    def _period_at(self, when: float) -> Counts:
        began = int(when) // self.period_seconds * self.period_seconds
        return self.periods.setdefault(began, Counts())

    def _shorten(self) -> None:
        """Join the periods into longer ones. Once each is a day, drop the oldest."""
        longer = [seconds for seconds in _PERIOD_SECONDS if seconds > self.period_seconds]
        if not longer:
            del self.periods[min(self.periods)]
            return
        shorter, self.periods, self.period_seconds = self.periods, {}, longer[0]
        for began, counts in shorter.items():
            self._period_at(began).add(counts)
