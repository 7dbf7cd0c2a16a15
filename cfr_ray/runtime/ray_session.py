"""Joining a Ray cluster, or starting a private one that stays on this machine."""

import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import ray
from ray._private import ray_constants

from cfr_ray.config.verbosity import is_verbose
from cfr_ray.errors import CfrError
from cfr_ray.runtime.private_home import private_environment
from cfr_ray.runtime.process import cores, if_killed, is_remote, redirected

_PRIVATE = "cfr_private"
_AGENT = re.compile(r"ray::\w+Agent|dashboard/agent\.py|agent/main\.py")
_TUNING = {
    # A task's worker takes seconds to start, and Ray would end it after one idle second.
    "RAY_idle_worker_killing_time_threshold_ms": str(10 * 60 * 1000),
    "RAY_preload_python_modules": "cfr_ray.runtime.preload",
    "RAY_enable_metrics_collection": "0",  # With no dashboard, nothing reads Ray's own.
}


class _Session:
    """This process's Ray, which lasts until the last of its users has left."""

    lock = threading.Lock()
    users = 0
    started: ExitStack | None = None
    """None if the Ray is the caller's own."""


def is_private() -> bool:
    """Whether the running Ray is one that `ray_session` started on this machine."""
    return _PRIVATE in ray.cluster_resources()


def on_this_node() -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


@contextmanager
def ray_session(*, serving: bool = False) -> Iterator[None]:
    """Use the Ray that this process has, else the one at RAY_ADDRESS, else a private one.

    With `serving`, the workers' logs come to this process, and a private Ray ignores SIGTERM.
    """
    if not is_verbose():
        warnings.filterwarnings("ignore", module=r"ray\.|cfr_ray\.runtime")
    with _Session.lock:
        if not ray.is_initialized():
            _Session.started = _start(serving)
        _Session.users += 1
    try:
        yield
    finally:
        with _Session.lock:
            _Session.users -= 1
            if not _Session.users and (started := _Session.started):
                _Session.started = None
                started.close()


def _start(serving: bool) -> ExitStack:
    """Return what ends it."""
    with ExitStack() as stack:
        variables, options = ({}, {}) if is_remote() else stack.enter_context(_private_ray())
        # Ray's processes die with the thread that starts them, so that thread is ours to keep.
        # Off the main thread, ray.init also leaves the caller's SIGTERM handler alone.
        thread = stack.enter_context(ThreadPoolExecutor(1, "ray"))
        stack.callback(lambda: thread.submit(ray.shutdown).result())
        # systemd and `timeout` signal Ray's processes too, which must last until open answers have
        # ended. They inherit this thread's mask. Only on Linux do they still die with this process.
        ignores_sigterm = serving and options and sys.platform == "linux"
        if ignores_sigterm:
            thread.submit(signal.pthread_sigmask, signal.SIG_BLOCK, {signal.SIGTERM}).result()
        try:
            thread.submit(_init, variables, serving, options).result()
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise CfrError(f"Cannot start or join Ray: {error}") from error
        if ignores_sigterm:
            _shut_down_by_sigkill()
        if options:
            # With the driver killed, they would spend minutes trying to report it.
            stack.enter_context(if_killed('kill -9 "$@"', *_agent_processes()))
        return stack.pop_all()


def _shut_down_by_sigkill() -> None:
    """Make `ray.shutdown` skip SIGTERM, after which it would wait a second for each process."""
    node: Any = ray._private.worker._global_node
    kill_all, raylet = node.kill_all_processes, _raylet()

    def kill_at_once(**options: bool) -> None:
        children = []
        with suppress(psutil.Error):
            children = raylet.children(recursive=True)
        kill_all(**options | {"allow_graceful": False})
        for child in children:  # A killed raylet cannot end them.
            with suppress(psutil.Error):
                child.kill()

    node.kill_all_processes = kill_at_once


def _raylet() -> psutil.Process:
    node: Any = ray._private.worker._global_node
    return psutil.Process(node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid)


def _agent_processes() -> list[int]:
    """The ids of the two helpers that the private Ray's raylet has started."""
    ids = []
    for child in _raylet().children():
        with suppress(psutil.Error):
            if _AGENT.search(" ".join(child.cmdline()[:3])):
                ids.append(child.pid)
    return ids


def _init(variables: Mapping[str, str], worker_logs: bool, options: Mapping[str, Any]) -> None:
    with ExitStack() as stack:
        stack.enter_context(_environment(variables))
        # Ray's native handler would take SIGTERM for a crash, and abort three seconds later.
        ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
        if not is_verbose():  # Ray's core has a log of its own, and announces its level there.
            stack.enter_context(_environment({"RAY_BACKEND_LOG_LEVEL": "fatal"}))
            nowhere = stack.enter_context(open(os.devnull, "w")).fileno()
            stack.enter_context(redirected(1, nowhere))
            stack.enter_context(redirected(2, nowhere))
        ray.init(
            log_to_driver=worker_logs or is_verbose(),
            logging_level=logging.INFO if is_verbose() else logging.CRITICAL,
            **options,
        )


@contextmanager
def _private_ray() -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    """Yield the environment and the options for `ray.init`."""
    options = {
        "address": "local",
        "num_cpus": max(cores() + 1, 4),  # Tasks must find room beside the long-lived workers.
        "resources": {_PRIVATE: 1},
        "include_dashboard": False,
    }
    clustered = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read its variable when it was imported.
    try:
        with private_environment() as variables:
            yield variables | _TUNING, options
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = clustered


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
