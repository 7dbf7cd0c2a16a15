"""`cfr serve`: the application on a Ray that lasts as long as the server does."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from cfr_ray.errors import CfrError, InputError
from cfr_ray.registry.home import Home
from cfr_ray.registry.keys import requires_keys
from cfr_ray.registry.manifest import Release
from cfr_ray.runtime.gpu_wait import SHARING, held_by, lacks_room
from cfr_ray.runtime.ports import free_port
from cfr_ray.runtime.process import is_remote
from cfr_ray.runtime.ray_session import is_private, ray_session
from cfr_ray.runtime.resources import cluster_gpus
from cfr_ray.runtime.serve_state import ServeState, serve_state
from cfr_ray.serving.application import (
    Address,
    bind,
    first_release,
    log_settings,
    replica_plan,
    teacher_of,
    with_setting,
)
from cfr_ray.serving.guards import KEY_VARIABLE, is_loopback, key_digest
from cfr_ray.serving.prefixes import application_name, checked_prefix, free_prefix
from cfr_ray.serving.ray_defaults import show_only_the_deployments_logs

logger = logging.getLogger(__name__)
_GRACE_SECONDS = 3
_changing = threading.RLock()
"""Held while a server of this process starts or stops."""
_open: set[str] = set()
"""The applications that this process is running."""


@contextmanager
def running(
    home: Home,
    agent: str,
    reference: str,
    overrides: dict[str, Any],
    host: str,
    port: int,
    route_prefix: str | None = None,
    teacher: str | None = None,
) -> Iterator[str]:
    """Yield the server's address once it answers."""
    asked = None if route_prefix is None else checked_prefix(route_prefix)
    release = first_release(home, agent, reference, overrides)
    endpoint = teacher_of(home, agent, reference, release, teacher)
    protected = is_loopback(host) or key_digest(os.environ.get(KEY_VARIABLE))
    is_allowed = release.manifest.settings.serve.allow_no_key
    if not (protected or is_allowed or requires_keys(home, agent)):
        command = home.command(agent, "keys", "add", "NAME")
        raise InputError(
            f"On {host}, anyone who reaches this machine could use it. Run `{command}`, set "
            f"{KEY_VARIABLE}, or pass --allow-no-key."
        )
    if not is_loopback(host):  # The address that is yielded must work, even if it is a name.
        hosts = [*release.manifest.settings.serve.hosts, *[host] * (":" not in host)]
        release = with_setting(release, "serve.hosts", hosts)
    if not (is_remote() or ray.is_initialized()):
        free_port(host, port)  # Before Ray's slow start.
    show_only_the_deployments_logs()
    with ray_session(serving=True), ExitStack() as stack:
        with _changing:
            state, direct = serve_state(), is_private()
            address = (host, free_port(host, port)) if direct else _proxy(state, host, port)
            name = application_name(agent, home.identity, reference, asked, address)
            if name in _open:
                raise InputError(f"This process serves {agent} already. Give another route prefix.")
            prefix = free_prefix(agent, name, asked, {} if direct else state.prefixes)
            _require_gpus(release, reference, name, state)
            try:
                own = (address, prefix) if direct else ()
                application = bind(home, agent, reference, release, *own, teacher=endpoint)
                if not state.running:
                    _start_serve(None if direct else address)
                _open.add(name)
                stack.callback(_remove, name)
                serve.run(application, name=name, route_prefix=None if direct else prefix)
            except (RuntimeError, RayError, RayServeException) as error:
                raise CfrError(f"The server did not start: {error}") from error
        stack.callback(_end_answers, name)
        yield _url(*address) + prefix.rstrip("/")


def _proxy(state: ServeState, host: str, port: int) -> Address:
    """Serve has one address for all applications, which is fixed when it starts."""
    if not state.running:
        return host, port if port and is_remote() else free_port(host, port)
    if state.address is None:
        raise InputError("Serve runs on this Ray with no HTTP proxy. Restart it with one.")
    if state.address != (host, port or state.address[1]):
        logger.warning("Serve listens on %s already, so this agent does too.", _url(*state.address))
    return state.address


def _require_gpus(release: Release, reference: str, name: str, state: ServeState) -> None:
    """Serve would wait for ever for a GPU that another application holds."""
    settings = release.manifest.settings
    wanted = replica_plan(release, reference).reserved_gpus() * settings.serve.min_replicas
    others = {other: gpus for other, gpus in state.gpus.items() if other != name}
    if wanted and others and lacks_room(wanted, others, cluster_gpus()):
        raise InputError(f"No GPU is left for this server. {held_by(others)} {SHARING}")


def _start_serve(proxy: Address | None) -> None:
    front: dict[str, Any] = {"proxy_location": "Disabled"}
    if proxy:
        front = {"http_options": {"host": proxy[0], "port": proxy[1]}}
    serve.start(**front, logging_config=log_settings())


def _end_answers(application: str) -> None:
    """Serve's own shutdown would break the open streams, with no word to their clients."""
    with suppress(RayError, RayServeException, TimeoutError):
        stopping = serve.get_deployment_handle("replica", application).broadcast(
            "stop", _GRACE_SECONDS
        )
        stopping.results(timeout_s=_GRACE_SECONDS + 10)
        time.sleep(0.3)  # For the last events to reach their clients.


def _remove(application: str) -> None:
    """A cluster's Serve stays. Any other goes with its last application."""
    with _changing:
        _open.discard(application)
        if is_remote() or serve_state().prefixes.keys() - {application}:
            serve.delete(application)
        else:
            serve.shutdown()


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
