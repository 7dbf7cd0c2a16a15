"""The Ray Serve application: a light ingress in front of autoscaled replicas."""

import os
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict
from ray import serve

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.config.verbosity import is_verbose
from cfr_ray.data.sources import check_name
from cfr_ray.registry.damage import require_whole
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.releases import open_reader
from cfr_ray.runtime.resources import Workers
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.guards import KEY_VARIABLE, key_digest
from cfr_ray.serving.ray_defaults import listen_on_the_nodes_address_only
from cfr_ray.serving.replica import Replica
from cfr_ray.serving.routes import http_app


class Arguments(BaseModel):
    """The `args` of a Serve config, which are the options of `cfr serve`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    home: str | None = None
    agent: str = "default"
    release: str = "champion"
    set: dict[str, Any] = {}


class Ingress:
    def __init__(self, replicas: Any, settings: Settings, digest: bytes | None) -> None:
        listen_on_the_nodes_address_only()
        self._dispatcher = Dispatcher(replicas, settings.serve.max_requests)
        self._settings = settings
        self._digest = digest or key_digest(os.environ.get(KEY_VARIABLE))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return http_app(self._dispatcher, self._settings, self._digest)


def log_settings() -> dict[str, Any]:
    return {"log_level": "INFO" if is_verbose() else "WARNING", "enable_access_log": is_verbose()}


def build(arguments: Arguments) -> Any:
    home, agent, reference = Home.find(arguments.home), arguments.agent, arguments.release
    return bind(home, agent, reference, first_release(home, agent, reference, arguments.set))


def first_release(home: Home, agent: str, reference: str, overrides: dict[str, Any]) -> Release:
    """Refuses one whose files are damaged, on which every replica would fail."""
    release = open_reader(home, check_name(agent, "agent")).release(reference)
    require_whole(release)
    return release.with_settings(RequestedSettings.of(None, overrides))


def bind(home: Home, agent: str, reference: str, release: Release) -> Any:
    settings = release.manifest.settings
    options = settings.serve
    most = options.max_replicas and max(options.max_replicas, options.min_replicas)
    workers = Workers.plan(settings, most, "serve.max_replicas")
    common = {
        # The ingress bounds the queue. Serve's own bound would also hold up health checks.
        "max_ongoing_requests": 2 * options.max_requests + 64,
        "logging_config": log_settings(),
        "graceful_shutdown_wait_loop_s": 0.2,
    }
    replicas = serve.deployment(
        Replica,
        name="replica",
        ray_actor_options={"num_cpus": workers.cpus, "num_gpus": workers.gpus},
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
    ingress = serve.deployment(
        serve.ingress()(Ingress), name="ingress", ray_actor_options={"num_cpus": 0}, **common
    )
    return ingress.bind(replicas, settings, key_digest(os.environ.get(KEY_VARIABLE)))
