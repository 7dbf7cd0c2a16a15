"""Erasing a person: find their requests, write the rows that were learned, and then delete."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path

from cfr_ray.config.command_line import cfr_command
from cfr_ray.data.job_folder import refuse_temporary
from cfr_ray.data.location import Location
from cfr_ray.errors import InputError, NotFoundError, StorageError
from cfr_ray.feedback.log.erasing import PersonInLog
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.feedback.log.lines import Feedback, LoggedRequest
from cfr_ray.feedback.log.users import folder_secrets, secret_id, user_hash
from cfr_ray.registry.home import Home
from cfr_ray.registry.keys import user_secret
from cfr_ray.registry.releases import open_reader
from cfr_ray.serving.jobs.records import Job
from cfr_ray.serving.jobs.store import JobStore
from cfr_ray.serving.lessons.history import taking_rows
from cfr_ray.workflows.erase.learned import Found, learned_rows, write_rows
from cfr_ray.workflows.key_results import Erased, LearnedRows


def erase_user(home: Home, agent: str, place: Location, user: str, out: Location | None) -> Erased:
    if not user:
        raise InputError("--erase-user needs the ID that the person's requests gave as `user`.")
    # A server takes no rows from its log meanwhile.
    with nullcontext() if home.is_export else taking_rows(home, agent):
        return _erase(home, agent, place, user, out)


def _erase(home: Home, agent: str, place: Location, user: str, out: Location | None) -> Erased:
    # The release is read after these, so that it has what any job which has ended learned.
    jobs = [] if home.is_export else JobStore(home, agent).all()
    log, reader = LogFolder(place), open_reader(home, agent)
    release = reader.release("challenger")
    out = _checked(out or Location.of(f"erased-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"), log)
    try:
        if not log.exists():
            raise NotFoundError(f"{place} is not a log. Give the DIR of `serve --log DIR`.")
        secrets = [*_agent_secret(home, agent), *folder_secrets(log)]
        person = PersonInLog(log, agent, {user_hash(secret, user) for secret in secrets})
        requests, feedback = person.requests(), person.feedback()
        for job in jobs:
            _refuse_while_learned(job, requests, feedback)
        found = learned_rows(reader, release, log, requests, feedback) if requests else ()
        lacking = sum(not all(log.image(n).is_file() for n in each.images) for each in requests)
        learned = [_written(each, out, log) for each in found]
    except OSError as error:
        raise StorageError(f"Nothing was erased, since a file failed: {error}") from None
    try:
        deleted = person.delete()
    except OSError as error:
        kept = f" Keep {out}, which has the rows that were learned." if learned else ""
        raise StorageError(
            f"{place} is not fully erased ({error}). Run this again.{kept}"
        ) from None
    warnings = _unreached(person, agent, {*map(secret_id, secrets)})
    if lacking:
        warnings.append(
            f"The images of {lacking:,} requests had left the log, so it cannot be told whether "
            "those were learned."
        )
    if not deleted.requests:
        warnings.append(f"The log has no request to {agent} whose `user` is exactly {user!r:.120}.")
    return Erased(
        requests=deleted.requests,
        images=deleted.images,
        feedback=deleted.feedback,
        learned=learned,
        warnings=warnings,
    )


def _refuse_while_learned(
    job: Job, requests: Sequence[LoggedRequest], feedback: Sequence[Feedback]
) -> None:
    """Refuse while a job may have a copy of these requests, which no release shows yet."""
    if job.has_ended or job.request.files:
        return
    if lesson := job.request.lesson:
        first, last = 0 if lesson.corrects else lesson.logged[0], lesson.logged[1]
        may_hold = any(each.takeover and first <= each.time <= last for each in requests)
    else:  # It came from the inbox, which gives a job the requests that have feedback.
        may_hold = any(said.time <= job.created for said in feedback)
    if may_hold:
        raise InputError(
            f"Nothing was erased, since the server's job {job.id} may be learning some of "
            "these requests. Run this again once it has ended, or cancel it."
        )


def _checked(out: Location, log: LogFolder) -> Location:
    if out.is_file() or any(out.entries()):
        raise InputError(f"{out} exists and is not an empty folder. Give --out another.")
    if out.scheme == log.root.scheme and Path(out.path).is_relative_to(log.root.path):
        raise InputError(f"{out} would keep the person's rows in the log. Give --out another.")
    if not out.scheme:
        refuse_temporary(Path(out.path), "The learned rows", "Give --out an absolute path.")
    return out


def _agent_secret(home: Home, agent: str) -> list[str]:
    if home.is_export:
        return []
    from cfr_ray.registry.store import Registry  # An export opens without MLflow.

    return [user_secret(Registry(home, agent))]


def _written(found: Found, out: Location, log: LogFolder) -> LearnedRows:
    """Write one file of rows, and return once it has reached the disk."""
    name = found.domain.name if found.domain else None
    file = out / f"{name or 'corrections'}{'.plain' if found.overrides else ''}.jsonl"
    if not out.scheme:
        Path(out.path).mkdir(0o700, parents=True, exist_ok=True)
    files = write_rows(found.rows, file, log)
    if not out.scheme:
        for each in {*files, *(one.parent for one in files)}:
            descriptor = os.open(each.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    command = None
    if found.domain and not found.domain.is_trained:
        # Without a purge, the champion would keep the rows while the release waits for a review.
        options = ["--rows", str(file), "--purge"]
        for key, value in found.overrides.items():
            options += ["--set", f"{key}={'null' if value is None else value}"]
        command = cfr_command("forget", name, *options)
    elif found.domain and all(each.logged for each in found.domain.trainings):
        # No data is left to learn it again from. The server begins it afresh, from new requests.
        command = cfr_command("forget", name, "--purge")
    return LearnedRows(domain=name, file=str(file), rows=len(found.rows), command=command)


def _unreached(person: PersonInLog, agent: str, known_secrets: set[str]) -> list[str]:
    """Return warnings for the requests of which this agent and home cannot tell the user."""
    others = sorted({name for name, _ in person.askers} - {agent})
    warnings = [
        f"The log also has requests to the agent {name}. Run this again with --agent {name}."
        for name in others
    ]
    if any(name == agent and secret not in known_secrets for name, secret in person.askers):
        warnings.append(
            f"Some requests were logged by an agent {agent} of another home, whose secret this one "
            "lacks. Run this again with that --home or MLFLOW_TRACKING_URI."
        )
    return warnings
