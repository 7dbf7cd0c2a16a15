"""MLflow's own pages, on a home."""

import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cfr_ray.config.verbosity import is_verbose
from cfr_ray.errors import CfrError
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.ports import free_port

_START_SECONDS, _POLL_SECONDS = 120, 1


@contextmanager
def mlflow_ui(registry: Registry, port: int) -> Iterator[str]:
    """Yield the address of the agent's page."""
    page = f"/#/models/{registry.agent}"
    if registry.home.server and registry.home.server.startswith("http"):
        with _recording_promotions(registry):
            yield registry.home.server.rstrip("/") + page
        return
    port = free_port("127.0.0.1", port)
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += [f"--backend-store-uri={registry.tracking_uri}", "--workers=1"]
    command += [f"--artifacts-destination={registry.home.folder / 'artifacts'}"]
    output = None if is_verbose() else subprocess.DEVNULL
    server = subprocess.Popen(
        command,
        stdout=output,
        stderr=output,
        cwd=registry.home.folder,
        env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        start_new_session=True,
    )
    try:
        _wait_for(url, server)
        with _recording_promotions(registry):
            yield url + page
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


@contextmanager
def _recording_promotions(registry: Registry) -> Iterator[None]:
    """Watch the aliases, so that a release that is promoted in the pages stops saying "Waiting"."""
    closed = threading.Event()

    def watch() -> None:
        while not closed.wait(_POLL_SECONDS):
            with suppress(CfrError):  # The next poll tries again.
                registry.repaired_aliases()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        closed.set()


def _wait_for(url: str, server: subprocess.Popen[bytes]) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(f"{url}/health", timeout=5):
            return
        time.sleep(0.3)
    raise CfrError("MLflow's server did not start. Run with --verbose for its log.")
