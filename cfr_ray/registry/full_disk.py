"""Recognising a full disk among the libraries' errors, and saying what to do about it."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cfr_ray.errors import DiskFullError
from cfr_ray.registry.home import Home

# SQLite, Arrow, safetensors and Ray's workers pass the cause on only as text.
_SIGNS = ("database or disk is full", os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_SQLITE_CANNOT_WRITE = ("disk I/O error", "unable to open database file")


def full_disk(error: BaseException, home: Home, agent: str) -> DiskFullError | None:
    """Return the error to show in place of this one, if a full disk caused it."""
    if isinstance(error, DiskFullError):
        return error
    causes = list(_causes(error))
    text = "\n".join(map(str, causes))
    if _SIGNS[0] in text or (
        any(sign in text for sign in _SQLITE_CANNOT_WRITE) and not _free_bytes(home.folder)
    ):
        folder = home.folder
    elif any(sign in text for sign in _SIGNS):
        files = [each.filename for each in causes if isinstance(each, OSError)]
        named = [Path(file).absolute().parent for file in files if isinstance(file, str)]
        folder = min(named or [home.folder, Path(tempfile.gettempdir())], key=_free_bytes)
    else:
        return None
    folder = home.folder if folder.is_relative_to(home.folder) else folder
    return DiskFullError(
        f"The disk that holds {folder} is full. Free some space there, then run this again. "
        f"To delete the agent's old releases, run: {home.command(agent, 'gc', '--keep', 1)}"
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
