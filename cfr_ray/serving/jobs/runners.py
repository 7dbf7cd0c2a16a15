"""Where a step of a job runs: in a process on this machine, or as a Ray job."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from cfr_ray.runtime.process import if_killed
from cfr_ray.serving.jobs.records import Job
from cfr_ray.serving.jobs.store import JobStore
from cfr_ray.teacher.endpoint import KEY_VARIABLE, Endpoint

Step = Literal["check", "learn"]
_KEYS = ("CFR_API_KEY", "CFR_UPSTREAM_KEY", "OPENAI_API_KEY")
_RAY_POLL_SECONDS = 1


@dataclass(frozen=True)
class Running:
    is_alive: Callable[[], bool]
    kill: Callable[[], None]
    """Returns once the step has ended."""


class Runner(Protocol):
    def start(self, store: JobStore, job: Job, step: Step) -> AbstractContextManager[Running]:
        """Start the step, or join it if it has outlasted an earlier server."""


def _withheld_keys(teacher: Endpoint | None) -> tuple[str, ...]:
    """A job may ask the server's teacher, but only as the scorer `judge`."""
    return _KEYS if teacher else (*_KEYS, KEY_VARIABLE)


def _command(store: JobStore, job: Job, step: Step, teacher: Endpoint | None) -> list[str]:
    module = [sys.executable, "-m", "cfr_ray.workflows.job"]
    judge = [teacher.url, teacher.settings.model_dump_json()] if teacher else []
    return [*module, step, str(store.home.folder), store.agent, job.id, *judge]


def _tracking(store: JobStore) -> dict[str, str]:
    """The address may hold a password, so it is not part of the command."""
    return {"MLFLOW_TRACKING_URI": store.home.server or ""}


class InOwnProcess:
    """The process ends with the server, and the next server resumes its job."""

    def __init__(self, environment: Mapping[str, str], teacher: Endpoint | None = None) -> None:
        withheld, self._teacher = _withheld_keys(teacher), teacher
        self._environment = {k: value for k, value in environment.items() if k not in withheld}

    @contextmanager
    def start(self, store: JobStore, job: Job, step: Step) -> Iterator[Running]:
        with store.output(job.id).open("ab") as output:
            process = subprocess.Popen(
                _command(store, job, step, self._teacher),
                env=self._environment | _tracking(store),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def kill() -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        try:
            with if_killed('kill -s KILL -- "-$1"', process.pid):
                yield Running(lambda: process.poll() is None, kill)
        finally:
            kill()


class AsRayJob:
    """The Ray job goes on while the server is away. Its driver is on the head, like the ingress."""

    def __init__(self, teacher: Endpoint | None = None) -> None:
        self._teacher = teacher

    @contextmanager
    def start(self, store: JobStore, job: Job, step: Step) -> Iterator[Running]:
        import ray
        from ray.job_submission import JobSubmissionClient

        context = ray.get_runtime_context()
        client = JobSubmissionClient(context.gcs_address)
        name = f"{job.id}-{job.crashes}"
        if name not in {each.submission_id for each in client.list_jobs()}:
            runtime: dict[str, Any] = dict(context.runtime_env)
            # The nodes have the keys in their own environment, so leaving them out is not enough.
            blank = dict.fromkeys(_withheld_keys(self._teacher), "")
            runtime["env_vars"] = runtime.get("env_vars", {}) | blank | _tracking(store)
            command = shlex.join(_command(store, job, step, self._teacher))
            client.submit_job(entrypoint=command, submission_id=name, runtime_env=runtime)

        def is_alive() -> bool:
            time.sleep(_RAY_POLL_SECONDS)
            return not client.get_job_status(name).is_terminal()

        def kill() -> None:
            client.stop_job(name)
            while is_alive():
                pass

        yield Running(is_alive, kill)
