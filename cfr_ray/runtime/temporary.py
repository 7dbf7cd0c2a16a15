"""A temporary folder that does not outlive its process."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_ROOT = Path("/tmp")  # Ray's sockets go under it, and a socket's path may have only 100 bytes.
_LOCK = "in-use"
# `read` returns when this process ends, however it does. Ray's processes then need a moment to go.
_DELETE_AFTERWARDS = 'read _; sleep 3; rm -rf "$0"'


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """After `kill -9`, a watching shell deletes it. If that is killed too, the next run does."""
    _delete_abandoned()
    folder = Path(tempfile.mkdtemp(prefix="cfr-", dir=_ROOT))
    command = ["/bin/sh", "-c", _DELETE_AFTERWARDS, str(folder)]
    nowhere = subprocess.DEVNULL
    with (
        open(folder / f".{_LOCK}", "w") as lock,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True
        ) as watcher,
    ):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / f".{_LOCK}").rename(folder / _LOCK)  # Only now can another run find it.
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            watcher.kill()


def _delete_abandoned() -> None:
    for folder in _ROOT.glob("cfr-*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with open(folder / _LOCK) as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
