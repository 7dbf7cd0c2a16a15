"""Decides which of a task's requests are answered here, at a promised agreement.

Each comparison of our answer with the teacher's is a check. The checks set a confidence limit
(`limit.py`). Sequential tests (`surprise.py`) watch for the teacher to disagree more than the
checks foretold: one for the task, and one for each of its labels.
"""

import random
from collections import OrderedDict, deque
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from cfr_ray.teacher.limit import Bands, Limit
from cfr_ray.teacher.surprise import Novelty, Surprise

_CHECKS_KEPT, _REQUESTS_KEPT, _PROMPTS_KEPT = 2000, 1000, 10_000
_CHECKS_A_REFIT = 10
_LEVEL, _FIRST_LEVEL = 0.95, 0.99
"""The levels of the bound. A task with no limit tries again and again, so it needs the higher."""

_TASK_FEARED = 0.08
"""The task's test looks for the teacher to disagree with this share more of our answers."""
_TASK_WARY, _TASK_NEW_RELEASE, _TASK_ALARM = 3.0, 4.0, 9.0
"""The scores at which audits are raised, a new release starts, and all traffic goes back."""
_WARY_AUDITS = 8
"""How many times as many audits there are while the task's score is high."""

_LABEL_USUAL, _LABEL_FEARED = 0.05, 0.9
"""A label's test takes at least the first rate of disagreement as usual, and fears the second."""
_LABEL_HELD_BACK, _LABEL_OUTDATED = 1.2, 14.0
"""The scores at which a label goes to the teacher, and its old rows are no longer learned."""
_CHECKS_AFTER_ALARM = 1000
"""For how long labels are still tested against what was usual before an alarm."""


class Action(StrEnum):
    """Who answers a request. The teacher answers an audit, too."""

    ANSWER = "answer"
    AUDIT = "audit"
    HAND_OVER = "hand_over"


@dataclass(frozen=True)
class Guess:
    """Our own answer to a request, made without knowing the teacher's reply."""

    confidence: float | None
    label: str | None
    """None unless the answer is one of a closed set."""
    release: int
    """It changes when the task's expert does."""
    prompt: str
    """A digest of the request, by which a repeat is known."""
    time: float
    """When the request came, as the log has it."""


@dataclass(frozen=True)
class Decision:
    """What to do with a request. `chance` is how likely it was to go to the teacher."""

    action: Action
    guess: Guess
    chance: float


@dataclass(frozen=True)
class Figures:
    """Where a task stands. `agreement` and `bound` are of the answers that reach the limit."""

    limit: float | None
    agreement: float | None
    bound: float | None
    checks: int
    held_back: tuple[str, ...]
    alarms: int


class _Check(NamedTuple):
    confidence: float
    agreed: bool


class Promise:
    """One task's confidence limit and audits. It is not thread-safe."""

    def __init__(self, agreement: float, audit: float, seed: int = 0) -> None:
        self.agreement = agreement
        self.audit = audit
        self._random = random.Random(seed)
        self._checks: deque[_Check] = deque(maxlen=_CHECKS_KEPT)
        self._traffic: deque[float] = deque(maxlen=_REQUESTS_KEPT)
        self._verdicts: OrderedDict[str, bool] = OrderedDict()  # The latest, by prompt.
        self._limit: Limit | None = None
        self._usual: Bands | None = None  # The bands from when there last was a limit.
        self._task = Surprise()
        self._novelty = Novelty()
        self._labels: dict[str | None, Surprise] = {}
        self._outdated: dict[str | None, float] = {}
        self._release: int | None = None
        self._alarms = 0
        self._checks_since_refit = 0
        self._checks_without_limit = 0
        self._audits_ahead = 0.0  # How many more audits there were than `audit` asks for.

    @property
    def limit(self) -> float | None:
        """The lowest confidence that is answered here, or None while nothing is."""
        return self._limit.confidence if self._limit else None

    def decide(self, guess: Guess) -> Decision:
        """Say who answers a request."""
        self._count(guess)
        if not self._is_sure(guess) or not self._verdicts.get(guess.prompt, True):
            return Decision(Action.HAND_OVER, guess, 1.0)
        chance = self._audit_chance(guess)
        self._audits_ahead += chance - self.audit
        action = Action.AUDIT if self._random.random() < chance else Action.ANSWER
        return Decision(action, guess, chance)

    def report(self, decision: Decision, agreed: bool, label: str | None = None) -> None:
        """Take the verdict on a request that `decide` sent on, and the teacher's label, if any."""
        self._check(decision.guess, agreed, label)

    def observe(self, guess: Guess, agreed: bool, label: str | None = None) -> None:
        """Take the verdict on a request that went to the teacher without a call to `decide`."""
        self._count(guess)
        self._check(guess, agreed, label)

    def figures(self) -> Figures:
        """Return where the task stands."""
        limit, agreement, bound = self._limit or (None, None, None)
        held_back = sorted(label for label in self._labels if label and self._is_held_back(label))
        return Figures(limit, agreement, bound, len(self._checks), tuple(held_back), self._alarms)

    def outdated(self) -> dict[str | None, float]:
        """Return each label on which the teacher changed its mind, and when it did.

        Its earlier answers with that label should not be learned. The key None means all answers.
        """
        return dict(self._outdated)

    def state(self) -> dict[str, Any]:
        """Return the evidence as JSON values, for `restore`."""
        return {
            "limit": self._limit and list(self._limit),
            "checks": [list(check) for check in self._checks],
            "traffic": list(self._traffic),
            "verdicts": list(self._verdicts.items()),
            "task": asdict(self._task),
            "novelty": asdict(self._novelty),
            "labels": [(label, asdict(surprise)) for label, surprise in self._labels.items()],
            "outdated": list(self._outdated.items()),
            "release": self._release,
            "alarms": self._alarms,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Take up the evidence that `state` returned. The settings may have changed since."""
        self._limit = state["limit"] and Limit(*state["limit"])
        self._checks.extend(_Check(*check) for check in state["checks"])
        self._traffic.extend(state["traffic"])
        self._verdicts.update(state["verdicts"])
        self._task = Surprise(**state["task"])
        self._novelty = Novelty(**state["novelty"])
        self._labels = {label: Surprise(**surprise) for label, surprise in state["labels"]}
        self._outdated = dict(state["outdated"])
        self._release = state["release"]
        self._alarms = state["alarms"]
        self._refit()

    def _is_sure(self, guess: Guess) -> bool:
        if self.limit is None or guess.confidence is None:
            return False
        return guess.confidence >= self.limit and not self._is_held_back(guess.label)

    def _is_held_back(self, label: str | None) -> bool:
        return label in self._labels and self._labels[label].score > _LABEL_HELD_BACK

    def _is_evidence(self, guess: Guess) -> bool:
        """Whether it stands for what we answer: a repeat may have been learned, so it does not."""
        return guess.prompt not in self._verdicts and not self._is_held_back(guess.label)

    def _audit_chance(self, guess: Guess) -> float:
        """Return the share to audit now. Raised audits are made up for by half as many later."""
        if self._task.score > _TASK_WARY:
            return min(1.0, _WARY_AUDITS * self.audit)
        return self.audit / 2 if self._audits_ahead > 0 else self.audit

    def _count(self, guess: Guess) -> None:
        """Note a request's confidence, and be wary of a release that has not been checked yet."""
        if guess.confidence is not None and self._is_evidence(guess):
            self._traffic.append(guess.confidence)
        if guess.release != self._release and self._limit:
            self._task.score = max(self._task.score, _TASK_NEW_RELEASE)
        self._release = guess.release

    def _check(self, guess: Guess, agreed: bool, label: str | None) -> None:
        is_evidence = self._is_evidence(guess)
        is_old_news = not agreed and not self._verdicts.get(guess.prompt, True)
        self._verdicts[guess.prompt] = agreed
        self._verdicts.move_to_end(guess.prompt)
        if len(self._verdicts) > _PROMPTS_KEPT:
            self._verdicts.popitem(last=False)
        novelty = self._novelty.add(label)
        if is_old_news:
            return
        if guess.confidence is not None:
            if is_evidence:
                self._checks.append(_Check(guess.confidence, agreed))
            if self._usual:
                usual = self._usual.disagreement(guess.confidence)
                self._test_label(guess, agreed, usual)
                self._test_task(guess, agreed, usual if agreed else min(usual, novelty))
        elif novelty < 1 and not agreed:
            self._test_task(guess, agreed, novelty)
        self._checks_without_limit = 0 if self._limit else self._checks_without_limit + 1
        self._checks_since_refit += 1
        if self._checks_since_refit >= _CHECKS_A_REFIT:
            self._refit()

    def _test_label(self, guess: Guess, agreed: bool, usual: float) -> None:
        surprise = self._labels.setdefault(guess.label, Surprise())
        usual = min(max(usual, _LABEL_USUAL), _LABEL_FEARED)
        surprise.add(agreed, usual, _LABEL_FEARED, guess.time)
        if surprise.score >= _LABEL_OUTDATED:
            surprise.score = _LABEL_OUTDATED
            self._outdated[guess.label] = surprise.since
        elif not surprise.score:
            del self._labels[guess.label]

    def _test_task(self, guess: Guess, agreed: bool, usual: float) -> None:
        """On an alarm, forget the checks from before the change, so that traffic goes back."""
        if not self._limit:
            return
        self._task.add(agreed, usual, usual + _TASK_FEARED * (1 - usual), guess.time)
        if self._task.score >= _TASK_ALARM:
            self._alarms += 1
            self._task = Surprise()
            self._limit = None
            self._checks.clear()
            self._verdicts.clear()

    def _refit(self) -> None:
        self._checks_since_refit = 0
        if not self._checks:
            self._limit = None
            return
        confidences, agreed = np.array(self._checks).T
        bands = Bands.of(confidences, agreed.astype(bool))
        level = _LEVEL if self._limit else _FIRST_LEVEL
        self._limit = bands.lowest_limit(np.array(self._traffic), self.agreement, level)
        if self._limit:
            self._usual = bands
        elif self._checks_without_limit > _CHECKS_AFTER_ALARM:
            self._usual = None
            self._labels.clear()
