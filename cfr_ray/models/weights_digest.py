"""The digest that pins the weights of a model in a local folder."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

PREFIX = "sha256:"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")
"""A folder may hold its weights in several formats. The first that it has is the one loaded."""
_CACHED_FROM_BYTES = 2**24


def is_digest(revision: str | None) -> bool:
    return revision is not None and revision.startswith(PREFIX)


def weights_digest(folder: Path) -> str | None:
    """Return a digest of the weight files' contents, or None if the folder has none."""
    for pattern in _WEIGHTS:
        if files := sorted(folder.glob(pattern)):
            with ThreadPoolExecutor(8) as pool:
                digests = "".join(pool.map(_file_digest, files))
            return PREFIX + hashlib.sha256(digests.encode()).hexdigest()
    return None


def _file_digest(file: Path) -> str:
    stat = file.stat()
    if stat.st_size < _CACHED_FROM_BYTES:
        return _hash(file)
    # The change time also reveals a file that was overwritten with its old mtime, as by `cp -p`.
    return _cached_hash(file.resolve(), f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")


@cache
def _cached_hash(file: Path, stamp: str) -> str:
    """Hash a file once for each stamp, and keep the result in the user's cache folder."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    record = root / "cfr-ray/digests" / hashlib.sha256(os.fsencode(file)).hexdigest()
    with suppress(OSError, ValueError):
        known_stamp, digest = record.read_text().split("\n")
        if known_stamp == stamp and len(digest) == 64:  # A record may be half written.
            return digest
    digest = _hash(file)
    with suppress(OSError):  # With a read-only cache, each process hashes the file once.
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{stamp}\n{digest}")
    return digest


def _hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
