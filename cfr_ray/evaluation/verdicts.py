"""What the scorer `judge` asks, and whom. `teacher/judging.py` has the judge that asks a model."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cfr_ray.errors import NoJudgeError


class Ruling(NamedTuple):
    is_right: bool
    model: str


Verdicts = dict[str, Ruling]
"""By `Pair.key`. They hold no text."""


@dataclass(frozen=True)
class Pair:
    """An answer to be compared with one reference."""

    answer: str
    reference: str
    domains: tuple[str, ...]
    """The domain of the row, and any that were merged into that."""
    expert: str | None
    """The domain whose expert answered."""
    verdicts: Verdicts
    """Those of the row's test record, to which a judge adds this pair's."""

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps([self.answer, self.reference]).encode()).hexdigest()[:32]


class Judge:
    """Knows only the verdicts in the test records."""

    def decide(self, pairs: Sequence[Pair]) -> list[bool]:
        """Return whether each answer is right. Raises an error rather than guess a verdict."""
        if unjudged := [pair for pair in pairs if pair.key not in pair.verdicts]:
            cause = f"there is no verdict on {len(unjudged):,} of its answers"
            raise _no_teacher(unjudged[0].domains[0], cause)
        return [pair.verdicts[pair.key].is_right for pair in pairs]

    def require(self, domain: str) -> None:
        """Raise an error if this domain's new answers could not be judged."""
        raise _no_teacher(domain, "it will give new answers")


def _no_teacher(domain: str, cause: str) -> NoJudgeError:
    return NoJudgeError(
        f"{domain} is scored by the judge, and {cause}. Pass --teacher URL and, unless the agent "
        "has that setting, --set teacher.model=NAME. Before a `report`, pass them to `evaluate`."
    )


_in_use: ContextVar[Judge] = ContextVar("judge_in_use", default=Judge())  # noqa: B039


def judge_in_use() -> Judge:
    return _in_use.get()


@contextmanager
def judged_by(judge: Judge) -> Iterator[None]:
    """Have this judge decide all that this thread scores within the block."""
    token = _in_use.set(judge)
    try:
        yield
    finally:
        _in_use.reset(token)
