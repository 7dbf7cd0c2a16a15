"""What a page shows of the jobs. A caller gets nothing about a domain that they do not reach."""

from dataclasses import asdict
from typing import Any

from cfr_ray.errors import NotFoundError
from cfr_ray.registry.store import CHALLENGER
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.records import Event, Job
from cfr_ray.serving.learning.aliases import Aliases, also_waiting
from cfr_ray.serving.learning.comparison import compare
from cfr_ray.serving.learning.from_inbox import CORRECTIONS

Json = dict[str, Any]
MOST_LISTED = 5
_UNTESTED = (
    "It has no test rows, so no review can score its corrections. An admin has to promote them."
)
_WAITING = {
    "validating_files": "Checking the rows.",
    "queued": "Waiting for its turn.",
    "running": "Starting.",
}


def may_move_aliases(caller: Caller) -> bool:
    """A release holds every domain, so an admin's key with only some of them is not enough."""
    return caller.may("admin") and caller.domains is None


def listing(jobs: JobQueue, caller: Caller) -> Json:
    """Return the open and the latest jobs, the newest first, with the agent's present state."""
    own = [job for job in jobs.jobs() if caller.reaches(job.request.domain)]
    shown = [job for at, job in enumerate(own) if at < MOST_LISTED or not job.has_ended]
    summaries = [summary(jobs, job, caller) for job in shown]
    # Read after the jobs, so that the aliases are never older than a job's release.
    aliases, manifest = Aliases.of(jobs.registry), jobs.registry.release(CHALLENGER).manifest
    names = [*(domain.name for domain in manifest.domains), *manifest.merged_into]
    return {"jobs": summaries, "domains": [*filter(caller.reaches, names)], **asdict(aliases)}


def summary(jobs: JobQueue, job: Job, caller: Caller) -> Json:
    """Return a job's state. `progress` is the share of its present stage that is done."""
    job, events = job.seen_by(caller.reaches), jobs.events(job.id, caller.reaches)
    made = job.outcome if job.outcome and job.outcome.learned else None
    told = [event for event in events if event.level == "info"]
    latest = told[-1] if told else None
    refusal = job.error.message if job.error and job.request.details == CORRECTIONS else ""
    return {
        "id": job.id,
        "domain": job.request.domain,
        "status": job.status,
        "is_active": not job.has_ended,
        "message": _message(job, latest),
        "progress": (latest.done or 0) / latest.total if latest and latest.total else None,
        # An ended job's last event only repeats how it ended.
        "warnings": _warnings(events[:-1] if job.finished else events),
        "release": made.release if made else None,
        "failed_review": bool(made and made.failed_review),
        "has_near_misses": "Did you mean" in refusal,
    }


def _warnings(events: list[Event]) -> list[str]:
    """The warning about missing test rows is reworded, since a page cannot follow its advice."""
    texts = [event.message for event in events if event.level == "warn"]
    return [_UNTESTED if ": no test rows, so " in text else text for text in texts]


def _message(job: Job, latest: Event | None) -> str:
    if not job.has_ended:
        return latest.message if latest else _WAITING[job.status]
    outcome = job.outcome
    if job.error and not (outcome and outcome.failed_review):
        return _with_the_pages_controls(job.error.message, job)
    if outcome is None:
        return "Nothing was changed."
    if not outcome.learned:
        return "The agent had learned these rows already."
    expert = {"head": "a head", "lora": "a LoRA"}[outcome.via]
    verdict = "passed its review" if outcome.promoted else "was held back"
    reason = "" if outcome.reason == "it passed" else f": {outcome.reason}"
    if lesson := job.request.lesson:
        expert += " from corrections" if lesson.corrects else " from model-labelled rows"
    return f"It learned {expert}. The release {verdict}{reason}."


def _with_the_pages_controls(error: str, job: Job) -> str:
    """Return an error whose advice names the page's control, where there is one for its flag."""
    flag, control = "pass --skip-bad-rows", "tick “Skip bad rows”"
    if job.request.details == CORRECTIONS:
        flag, control = "pass --new-answers", "press the button below"
    if flag not in error:
        return error
    lines = error.replace(flag, control).splitlines()
    return "\n".join(line for line in lines if "extra_body=" not in line)


def outcome(jobs: JobQueue, identity: str, caller: Caller) -> Json:
    """Return what a job's release changed, and what may be done with it now."""
    missing = NotFoundError(f"No job with the id {identity!r:.120} has made a release.")
    try:
        job = jobs.get(identity).seen_by(caller.reaches)
    except NotFoundError:
        raise missing from None
    made, registry = job.outcome, jobs.registry
    if not (caller.reaches(job.request.domain) and made and made.learned):
        raise missing
    aliases, release = Aliases.of(registry), registry.release(made.release)
    parent = release.manifest.parent
    before = registry.release(parent) if parent else None
    is_admin = may_move_aliases(caller)
    return {
        "release": release.number,
        **asdict(aliases),
        **asdict(compare(before, release, job.request.domain, caller)),
        "corrections": made.corrections and made.corrections.model_dump(include={"given", "fixed"}),
        "can_promote": aliases.can_promote(release),
        "can_roll_back": aliases.can_roll_back(release),
        "is_admin": is_admin,
        "also_waiting": also_waiting(registry, release, aliases.champion) if is_admin else [],
    }
