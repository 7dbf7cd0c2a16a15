"""Making a job from what was corrected or labelled in the inbox."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cfr_ray.data.labels import key_of
from cfr_ray.data.location import Location
from cfr_ray.heads.training_labels import is_label
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import CHALLENGER
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.records import Event, Job, JobRequest
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.request_log import RequestLog

CORRECTIONS = {"source": "corrections"}
"""The `details` of a job that learns a domain's corrections."""
_TRAINS = (
    "A head needs two or more different short labels, so a LoRA is trained. That takes longer."
)


def learn_corrections(
    jobs: JobQueue, log: RequestLog, caller: Caller, domain: str, *, new_answers: bool
) -> Job:
    """Queue a job that extends a domain by its corrections."""
    release = jobs.registry.release(CHALLENGER)
    if not (caller.reaches(domain) and release.manifest.domain(domain)):
        raise ApiError(404, "model_not_found", f"No domain is named {domain!r:.120}.", "domain")
    with _staged(jobs, log, caller, release, domain, None) as (file, count, events):
        # With more rows than this setting, `learn` would take them for new data.
        is_many = count > release.manifest.defaults.train.corrections
        request = JobRequest(
            domain=domain,
            data=file.name,
            settings={"train.corrections": count} if is_many else {},
            extend=True,
            new_answers=new_answers,
            owner=caller.name,
            details=CORRECTIONS,
        )
        return jobs.submit(file.parent, request, events)


def learn_requests(
    jobs: JobQueue, log: RequestLog, caller: Caller, domain: str, rows: Collection[tuple[str, int]]
) -> Job:
    """Queue a job that learns labelled requests as a new domain, by a head where one will do."""
    release = jobs.registry.release(CHALLENGER)
    if not caller.reaches(domain):
        allowed = ", ".join(sorted(caller.domains or ()))
        message = f"This key can teach only these domains: {allowed}."
        raise ApiError(403, "domain_not_allowed", message, "domain")
    if release.manifest.domain(domain) or domain in release.manifest.merged_into:
        message = (
            f"A domain is already named {domain}. Choose another name. To add these requests to "
            f"{domain}, save them with that domain, and learn its corrections."
        )
        raise ApiError(409, "name_taken", message, "domain")
    with _staged(jobs, log, caller, release, domain, rows) as (file, count, events):
        if count < len(rows):
            message = (
                f"Left out {len(rows) - count:,} of {len(rows):,} requests, which have no label, "
                "belong to a domain, or cannot be read."
            )
            events.append(Event(message=message, level="warn"))
        settings: dict[str, Any] = {}
        if release.manifest.settings.spec.has_heads:
            if _are_labels(file):
                settings[f"domains.{domain}.expert.kind"] = "head"
            else:
                events.append(Event(message=_TRAINS, level="warn"))
        request = JobRequest(domain=domain, data=file.name, settings=settings, owner=caller.name)
        return jobs.submit(file.parent, request, events)


@contextmanager
def _staged(
    jobs: JobQueue,
    log: RequestLog,
    caller: Caller,
    release: Release,
    domain: str,
    rows: Collection[tuple[str, int]] | None,
) -> Iterator[tuple[Path, int, list[Event]]]:
    """Yield the file of `rows` or else of the corrections, its row count, and any warnings."""
    from cfr_ray.feedback.inbox.files import write_for_learning  # scikit-learn is slow to import.

    if any(job.request.domain == domain and not job.has_ended for job in jobs.jobs()):
        message = f"{domain} is being learned already. Wait for that job to end."
        raise ApiError(409, "already_learning", message, "domain")
    with jobs.staging() as folder:
        out = Location.of(folder)
        file, count, warnings = write_for_learning(
            log.writer.folder, log.agent, release, out, caller, domain=domain, rows=rows
        )
        if file is None:
            lack = (
                f"{domain} has no corrections that are yet to be learned."
                if rows is None
                else "None of these requests has a label that is yet to be learned."
            )
            raise ApiError(400, "nothing_to_learn", " ".join([lack, *warnings[:3]]))
        yield Path(file), count, [Event(message=text, level="warn") for text in warnings]


def _are_labels(file: Path) -> bool:
    """Return whether a head can learn the answers. A row that calls a tool has no `answer`."""
    with file.open("rb") as lines:
        answers = {json.loads(line).get("answer") for line in lines}
    if not all(answer and is_label(answer) for answer in answers):
        return False
    return len({*map(key_of, answers)}) > 1
