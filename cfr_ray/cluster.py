"""Joining a Ray cluster, or starting a private one that stays on this machine."""

import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants

from cfr_ray.errors import CfrError
from cfr_ray.process import is_verbose, redirected

_TOKEN = secrets.token_hex(32)  # Ray keeps the first token that a process sees.
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = "cfr_private"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def is_remote() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def is_private() -> bool:
    """Whether the running Ray is one that `ray_session` started."""
    return _PRIVATE in ray.cluster_resources()


@contextmanager
def ray_session(*, worker_logs: bool = False) -> Iterator[None]:
    """Use the Ray that this process has, else the one at RAY_ADDRESS, else a private one."""
    if not is_verbose():
        warnings.filterwarnings("ignore", module=r"ray\.|cfr_ray\.pipeline")
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        variables, options = ({}, {}) if is_remote() else stack.enter_context(_private_ray())
        stack.callback(ray.shutdown)
        try:
            _init(variables, worker_logs, options)
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise CfrError(f"Cannot start or join Ray: {error}") from error
        yield


def _init(variables: Mapping[str, str], worker_logs: bool, options: Mapping[str, Any]) -> None:
    with ExitStack() as stack:
        stack.enter_context(_environment(variables))
        if threading.current_thread() is threading.main_thread():  # Ray would take it over.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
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
def private_environment() -> Iterator[dict[str, str]]:
    """Yield the variables under which a Ray node listens on loopback and calls nobody.

    Ray asks the clouds' metadata addresses where it runs unless ~/ray_bootstrap_config.yaml
    exists, so it gets a home folder of its own, with links to the user's caches and credentials.
    """
    # Ray's sockets go under this folder, and a socket's path may have only about 100 bytes.
    folder = Path(tempfile.mkdtemp(prefix="cfr-", dir="/tmp"))
    try:
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        with suppress(OSError):  # Else a first download would go when this folder does.
            (Path.home() / ".cache").mkdir(exist_ok=True)
        for name in (".cache", ".config", ".local", ".aws", ".mlflow", "Library"):
            if (Path.home() / name).exists():
                (folder / name).symlink_to(Path.home() / name)
        yield {
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
            "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
            # At Ray's default of 15, any busy program starves the workers until they time out.
            "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
        }
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _private_ray() -> Iterator[tuple[dict[str, str], dict[str, Any]]]:
    """Yield the environment and the options for `ray.init`."""
    options = {
        "address": "local",
        "num_cpus": max(cores() + 1, 4),  # Ray Data hangs when actors hold every CPU.
        "resources": {_PRIVATE: 1},
        "include_dashboard": False,
    }
    clustered = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read its variable when it was imported.
    try:
        with private_environment() as variables:
            yield variables, options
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
