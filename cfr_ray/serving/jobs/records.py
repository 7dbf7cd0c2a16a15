"""What is stored of a job: what was asked for, what happened, and how it ended."""

import re
import time
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cfr_ray.results import Corrections

FORMAT = 1
Status = Literal["validating_files", "queued", "running", "succeeded", "failed", "cancelled"]
Level = Literal["info", "warn", "error"]
Reaches = Callable[[str], bool]
"""Whether a caller may know of a domain."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Lesson(Record):
    """What is special about a job that a server took from its own log."""

    logged: tuple[float, float]
    """The times of its first line and of its last."""
    corrects: bool = False
    """Whether its rows are people's corrections, and not a teacher's answers."""
    dropped: str | None = None
    """A file of the teacher's rows that a head should no longer have."""
    outdated: str = ""
    """A digest of the teacher's changes of mind that were known when it was made."""


class JobRequest(Record):
    domain: str
    data: str
    """A file or a folder that `learn` reads, as a path within the staging folder."""
    test_data: str | None = None
    """Likewise, for test rows in place of those that `data` has."""
    settings: dict[str, Any] = {}
    """By dotted key. They hold for this job alone, and never become the agent's defaults."""
    extend: bool = False
    replace: bool = False
    new_answers: bool = False
    skip_bad_rows: bool = False
    owner: str | None = None
    """The name of the key that asked for it."""
    metadata: dict[str, str] | None = None
    files: tuple[str, ...] = ()
    """The ids of the uploaded files that end with the job."""
    details: dict[str, Any] = {}
    """Whatever else the submitter wants to read back. The queue does not use it."""
    lesson: Lesson | None = None


class Outcome(Record):
    """The release that a job led to, and what its review decided."""

    release: int
    champion_before: int | None
    """The champion when the job began, against which the release was reviewed."""
    learned: bool
    """False if the agent had these rows already, so that the job made no release."""
    promoted: bool
    failed_review: bool
    """If so, the release was discarded, so that no later one builds on it."""
    reason: str
    via: Literal["head", "lora"]
    accuracy: float | None = None
    """In percent, on the domain's test rows."""
    corrections: Corrections | None = None


class Failure(Record):
    code: str
    message: str


class Ending(Record):
    """What a job's process leaves behind. A check that passes leaves neither field."""

    outcome: Outcome | None = None
    error: Failure | None = None


class Event(Record):
    message: str
    level: Level = "info"
    created: float = Field(default_factory=time.time)
    stage: str | None = None
    """For an event that tells of progress: the stage, with `done` of its `total`."""
    done: int | None = None
    total: int | None = None
    domains: tuple[str, ...] = ()
    """The other domains that the message names."""


class Job(Record):
    format: int = FORMAT
    id: str
    request: JobRequest
    status: Status
    created: float = Field(default_factory=time.time)
    finished: float | None = None
    outcome: Outcome | None = None
    """A job that failed its review has this as well as `error`."""
    error: Failure | None = None
    other_domains: tuple[str, ...] = ()
    """The agent's other domains when the job ended."""
    cancelling: bool = False
    crashes: int = 0
    """How often its process has died without an ending."""

    @property
    def has_ended(self) -> bool:
        return self.status in ("succeeded", "failed", "cancelled")

    def seen_by(self, reaches: Reaches) -> "Job":
        """Return the job with nothing in it of the domains that a caller may not know of."""
        hidden = [name for name in self.other_domains if not reaches(name)]
        if not hidden:
            return self
        outcome, error = self.outcome, self.error
        if outcome:
            reason = "it passed" if outcome.promoted else _without(hidden, outcome.reason)
            counts = outcome.corrections and outcome.corrections.model_copy(update={"broken": None})
            outcome = outcome.model_copy(update={"reason": reason, "corrections": counts})
        if error and error.code != "bad_data":  # That message quotes only the caller's own rows.
            error = Failure(code=error.code, message=_without(hidden, error.message))
        known = tuple(name for name in self.other_domains if name not in hidden)
        return self.model_copy(update={"outcome": outcome, "error": error, "other_domains": known})


def named_in(text: str, domains: tuple[str, ...] | list[str]) -> tuple[str, ...]:
    """Return those of the domains that a text names."""
    words = set(re.findall(r"[\w-]+", text))
    return tuple(name for name in domains if name in words)


def _without(hidden: list[str], text: str) -> str:
    """Replace each clause that names a hidden domain."""
    stand_in = "it was held back for a reason that an admin's key can read"
    clauses = (stand_in if named_in(clause, hidden) else clause for clause in text.split("; "))
    return "; ".join(dict.fromkeys(clauses))
