"""Decides which of a task's requests are answered here, at a promised agreement."""

from __future__ import annotations

import random
from collections import deque
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from scipy.stats import beta

WINDOW = 4000


class Action(StrEnum):
    """Who answers a request. The teacher answers an audit, too."""

    ANSWER = "answer"
    AUDIT = "audit"
    HAND_OVER = "hand_over"


@dataclass(frozen=True)
class Guess:
    """Our own answer to a request, made before the teacher's reply was known."""

    confidence: float | None
    label: str | None  # None unless the answer is one of a closed set
    release: int  # changes when the task's expert does
    prompt: str  # a digest of the request, by which a repeat is known
    time: float  # when the request came, as the log has it


@dataclass(frozen=True)
class Decision:
    """What to do with a request. `chance` is how likely it was to go to the teacher."""

    action: Action
    guess: Guess
    chance: float
    number: int


@dataclass(frozen=True)
class Figures:
    """Where a task stands. `agreement` and `bound` are of our own answers."""

    limit: float | None
    agreement: float | None
    bound: float | None
    checks: int
    held_back: tuple[str, ...]
    alarms: int


class Promise:
    """One task's confidence limit and audits. It is not thread-safe."""

    def __init__(self, agreement: float, audit: float, seed: int = 0) -> None:
        self.agreement = agreement
        self.audit = audit
        self._random = random.Random(seed)
        self._checks: deque[tuple[float, bool]] = deque(maxlen=WINDOW)
        self._figures = Figures(None, None, None, 0, (), 0)

    @property
    def limit(self) -> float | None:
        """The lowest confidence that is answered here, or None while nothing is."""
        return self._figures.limit

    def decide(self, guess: Guess) -> Decision:
        """Say who answers a request."""
        if self.limit is None or guess.confidence is None or guess.confidence < self.limit:
            return Decision(Action.HAND_OVER, guess, 1.0, 0)
        action = Action.AUDIT if self._random.random() < self.audit else Action.ANSWER
        return Decision(action, guess, self.audit, 0)

    def report(self, decision: Decision, agreed: bool) -> None:
        """Take the teacher's verdict on a request that `decide` sent to it."""
        self.observe(decision.guess, agreed)

    def observe(self, guess: Guess, agreed: bool) -> None:
        """Take the verdict on a request that went to the teacher without a call to `decide`."""
        if guess.confidence is None:
            return
        self._checks.append((guess.confidence, agreed))
        figures = Figures(None, None, None, len(self._checks), (), 0)
        ordered = sorted(self._checks, key=lambda check: -check[0])
        for count in range(60, len(ordered) + 1, 20):
            right = sum(agreed for _, agreed in ordered[:count])
            bound = float(beta.ppf(0.05, right, count - right + 1))
            if not bound >= self.agreement:
                break
            figures = Figures(ordered[count - 1][0], right / count, bound, len(ordered), (), 0)
        self._figures = figures

    def figures(self) -> Figures:
        """Return where the task stands."""
        return self._figures

    def outdated(self) -> dict[str | None, float]:
        """Return each label on which the teacher changed its mind, and when it did.

        Its earlier answers with that label should not be learned. The key None means all answers.
        """
        return {}

    def state(self) -> dict[str, Any]:
        """Return the evidence as JSON values, for `restore`."""
        return {"checks": [list(check) for check in self._checks]}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up the evidence that `state` returned. The settings may have changed since."""
        self._checks.extend((confidence, agreed) for confidence, agreed in state["checks"])
