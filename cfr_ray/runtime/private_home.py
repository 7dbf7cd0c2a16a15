"""The temporary home of a private Ray, and the variables that keep that Ray on this machine."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cfr_ray.runtime.temporary import temporary_folder

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_TOKEN = secrets.token_hex(32)  # Ray keeps the first token that a process sees.


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """Yield the variables under which a Ray node listens on loopback and calls nobody.

    Ray asks the clouds' metadata addresses where it runs unless ~/ray_bootstrap_config.yaml
    exists, so it gets a home folder of its own, with links to the user's caches and credentials.
    """
    with temporary_folder() as folder:
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        with suppress(OSError):  # Without it, a first download would be deleted with this folder.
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
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "NCCL_SOCKET_IFNAME": LOOPBACK,
        }
