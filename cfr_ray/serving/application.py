"""The Ray Serve application: a light ingress in front of autoscaled replicas."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict
from ray import serve

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.config.verbosity import is_verbose
from cfr_ray.data.job_folder import refuse_temporary
from cfr_ray.data.location import Location
from cfr_ray.data.sources import check_name
from cfr_ray.errors import InputError, SettingsError
from cfr_ray.registry.damage import require_whole
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.releases import open_reader
from cfr_ray.registry.teacher_files import endpoint_for
from cfr_ray.runtime.process import collect_garbage_rarely
from cfr_ray.runtime.ray_session import is_private
from cfr_ray.runtime.resources import TOKEN_CPUS, Workers, has_cpu_workers, without_gpus
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.front import Front, needs_jobs
from cfr_ray.serving.guards import KEY_VARIABLE, key_digest
from cfr_ray.serving.jobs.runners import AsRayJob, InOwnProcess, Runner
from cfr_ray.serving.listener import listen
from cfr_ray.serving.ray_defaults import listen_on_the_nodes_address_only
from cfr_ray.serving.replica import Replica
from cfr_ray.serving.uploads import MAX_UPLOADS
from cfr_ray.teacher.endpoint import Endpoint

logger = logging.getLogger(__name__)
_HEAD_NODE = "node:__internal_head__"


class Arguments(BaseModel):
    """The `args` of a Serve config, which are the options of `cfr serve`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    home: str | None = None
    agent: str = "default"
    release: str = "champion"
    upstream: str | None = None
    log: str | None = None
    learn: bool = False
    teacher: str | None = None
    set: dict[str, Any] = {}


def _prepare_process() -> None:
    collect_garbage_rarely()
    listen_on_the_nodes_address_only()
    # MLflow would retry for four minutes before an outage showed.
    os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="1", MLFLOW_HTTP_REQUEST_TIMEOUT="20")


class DeployedReplica(Replica):
    def __init__(self, *arguments: Any) -> None:
        _prepare_process()
        super().__init__(*arguments)


Address = tuple[str, int]


class Ingress:
    async def __init__(  # type: ignore[misc]
        self,
        replicas: Any,
        home: Home,
        agent: str,
        settings: Settings,
        digest: bytes | None,
        address: Address | None,
        prefix: str,
        runners: tuple[Runner, ...],
        teacher: Endpoint | None,
    ) -> None:
        _prepare_process()
        dispatcher = Dispatcher(replicas, settings.serve.max_requests)
        digest = digest or key_digest(os.environ.get(KEY_VARIABLE))
        self._front = Front(dispatcher, home, agent, settings, digest, prefix, runners, teacher)
        await self._front.start()
        self._listening = address and listen(self._front.app, *address)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._front.app

    async def __del__(self) -> None:
        """Serve awaits this before it ends the process."""
        if front := getattr(self, "_front", None):
            await front.close()


def log_settings() -> dict[str, Any]:
    return {"log_level": "INFO" if is_verbose() else "WARNING", "enable_access_log": is_verbose()}


def build(arguments: Arguments) -> Any:
    home, agent, reference = Home.find(arguments.home), arguments.agent, arguments.release
    named = {
        "serve.upstream": arguments.upstream,
        "serve.log": arguments.log,
        "serve.learn": arguments.learn,
    }
    overrides = arguments.set | {key: value for key, value in named.items() if value}
    RequestedSettings.of(None, overrides).for_command("serve").refuse_without_teacher(
        arguments.teacher
    )
    release = first_release(home, agent, reference, overrides)
    teacher = teacher_of(home, agent, reference, release, arguments.teacher)
    return bind(home, agent, reference, release, teacher=teacher)


def teacher_of(
    home: Home, agent: str, reference: str, release: Release, url: str | None
) -> Endpoint | None:
    """Return the checked teacher at this address, and warn if the server cannot learn from it."""
    if url is None:
        return None
    settings = release.manifest.settings
    newest = release if home.is_export else open_reader(home, agent).release("challenger")
    bars = (*settings.teacher.barred, *newest.manifest.defaults.teacher.barred)
    teacher = endpoint_for(home, agent, url, settings.teacher.model_copy(update={"barred": bars}))
    if not settings.serve.log:
        logger.warning("With no --log, the server hands requests over and learns nothing.")
    elif not needs_jobs(home, reference, settings, teacher):
        logger.warning(
            "An export or a numbered release never changes, so the server hands requests over "
            "and learns nothing."
        )
    return teacher


def first_release(home: Home, agent: str, reference: str, overrides: dict[str, Any]) -> Release:
    """Refuses one on which every replica would fail, such as one whose files are damaged."""
    release = open_reader(home, check_name(agent, "agent")).release(reference)
    require_whole(release)
    requested = RequestedSettings.of(None, overrides).for_command("serve")
    release = release.with_settings(requested)
    options = release.manifest.settings.serve
    if options.canary and "serve.canary" in requested.overrides and reference != "champion":
        raise SettingsError("serve.canary: it works only beside the champion, so omit --release.")
    if options.learn and (home.is_export or reference.isdecimal()):
        raise SettingsError(
            "serve.learn: an export or a numbered release never changes, so what a job learns "
            "would not answer. Serve the champion of a home."
        )
    if options.log:
        release = with_setting(release, "serve.log", _log(options.log))
    if release.manifest.settings.serve.upstream is not None:
        from cfr_ray.serving.upstream.connection import adapters_for, check_release

        check_release(release)
        adapters_for(home, agent, release.manifest.settings).check()
    return release


def with_setting(release: Release, key: str, value: object) -> Release:
    """Return the release with one more setting changed, and all of the call's others kept."""
    settings = with_values(release.manifest.settings, {key: value})
    return replace(release, manifest=release.manifest.model_copy(update={"settings": settings}))


def _log(uri: str) -> str:
    """As an absolute path, since the ingress may start in another folder."""
    place = Location.of(uri)
    if not place.scheme:
        refuse_temporary(Path(place.path), "The log", "Give an absolute path or a URI.")
        if place.is_file():
            raise InputError(f"{place} is a file. Give --log a folder.")
    return str(place)


def replica_plan(release: Release, reference: str) -> Workers:
    """Return the most replicas and what each holds, which later releases cannot change."""
    settings = release.manifest.settings
    options = settings.serve
    may_gain_a_lora = not reference.isdecimal() and settings.expert.kind != "head"
    needs_backbone = release.manifest.uses_backbone or may_gain_a_lora
    if options.upstream or (has_cpu_workers() and not needs_backbone):
        settings = without_gpus(settings)
    most = options.max_replicas and max(options.max_replicas, options.min_replicas)
    return Workers.plan(settings, most, "serve.max_replicas")


def bind(
    home: Home,
    agent: str,
    reference: str,
    release: Release,
    address: Address | None = None,
    prefix: str = "/",
    *,
    teacher: Endpoint | None = None,
) -> Any:
    """With an `address`, the ingress listens there itself under `prefix`, and needs no proxy."""
    settings = release.manifest.settings
    options, workers = settings.serve, replica_plan(release, reference)
    # A reservation for each of its threads would leave no room for a second agent.
    cpus = TOKEN_CPUS if is_private() else 1
    common = {
        # The ingress bounds the queue. Serve's own bound would also hold up health checks.
        "max_ongoing_requests": 4 * (options.max_requests + MAX_UPLOADS),
        "logging_config": log_settings(),
        "graceful_shutdown_wait_loop_s": 0.2,
    }
    replicas = serve.deployment(
        DeployedReplica,
        name="replica",
        ray_actor_options={"num_cpus": cpus, "num_gpus": workers.reserved_gpus()},
        autoscaling_config={
            "min_replicas": options.min_replicas,
            "max_replicas": max(workers.count, options.min_replicas),
            "target_ongoing_requests": settings.generate.batch_size,
            "upscale_delay_s": options.upscale_seconds,
            "downscale_delay_s": options.downscale_seconds,
            "look_back_period_s": max(options.upscale_seconds, 2),
            "metrics_interval_s": 1,
        },
        health_check_period_s=2,
        health_check_timeout_s=120,
        graceful_shutdown_timeout_s=120,
        max_constructor_retry_count=3,
        **common,
    ).bind(home, agent, reference, release, workers)
    placement: dict[str, Any] = {"num_cpus": 0}
    learns = needs_jobs(home, reference, settings, teacher)
    if learns:  # A Ray job's driver runs on the head, and reads the uploads from its disk.
        placement["resources"] = {_HEAD_NODE: 0.001}
    ingress = serve.deployment(
        serve.ingress()(Ingress), name="ingress", ray_actor_options=placement, **common
    )
    digest = key_digest(os.environ.get(KEY_VARIABLE))
    runners = _job_runners(teacher) if learns else ()
    return ingress.bind(replicas, home, agent, settings, digest, address, prefix, runners, teacher)


def _job_runners(teacher: Endpoint | None) -> tuple[Runner, ...]:
    """Return where jobs learn and, unless the queue's default will do, where they are checked."""
    if not is_private():
        return (AsRayJob(teacher),)
    # With the ingress's own variables, a job would take the server's Ray for a cluster.
    return (InOwnProcess(os.environ, teacher),) * 2
