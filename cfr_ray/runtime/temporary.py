"""A temporary folder that does not outlive its process."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cfr_ray.runtime.process import if_killed

_ROOT = Path("/tmp")  # Ray's sockets go under it, and a socket's path may have only 100 bytes.
_LOCK = "in-use"
_DELETE = 'sleep 3; rm -rf "$1"'  # Ray's processes need a moment to go.


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """After `kill -9`, a watching shell deletes it. If that is killed too, the next run does."""
    _delete_abandoned()
    folder = Path(tempfile.mkdtemp(prefix="cfr-", dir=_ROOT))
    with open(folder / f".{_LOCK}", "w") as lock, if_killed(_DELETE, folder):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / f".{_LOCK}").rename(folder / _LOCK)  # Only now can another run find it.
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _delete_abandoned() -> None:
    for folder in _ROOT.glob("cfr-*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with open(folder / _LOCK) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
