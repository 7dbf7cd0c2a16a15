"""Scratch space that every node can reach, and that does not outlive its run."""

import hashlib
import os
import pickle
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cfr_ray.data.location import Location
from cfr_ray.errors import SettingsError
from cfr_ray.registry.home import Home
from cfr_ray.settings import Settings


class Cache:
    def __init__(self, home: Home, agent: str, settings: Settings) -> None:
        self._home = home = home.writable
        root = Location.of(settings.cache.dir or home.folder / "cache")
        if settings.cache.dir:  # Others may share it, and only our own locks are known here.
            owner = f"{socket.gethostname()}:{home.folder}"
            root /= hashlib.sha256(owner.encode()).hexdigest()[:16]
        self._rows, self._checkpoints = root / "rows", root / "checkpoints" / agent

    def checkpoints(self, domain: str | None = None) -> Location:
        """Trainable weights only. They stay after a failure, for the run that resumes."""
        return self._checkpoints / domain if domain else self._checkpoints

    @contextmanager
    def scratch(self) -> Iterator[Location]:
        """A folder for rows and their encodings. They are the user's data, so it always goes."""
        self.clear_dead_runs()
        token = os.urandom(8).hex()
        with self._home.lock(f"run-{token}"):
            try:
                yield self._rows / token
            finally:
                self._clear(self._rows / token)

    def clear_dead_runs(self) -> None:
        for folder in self._rows.entries()[1]:
            with self._home.lock(f"run-{folder.name}", wait=False) as abandoned:
                if abandoned:
                    self._clear(folder)

    def _clear(self, folder: Location) -> None:
        folder.delete_folder()
        (self._home.folder / "locks" / f"run-{folder.name}").unlink(missing_ok=True)


def save(file: Location, value: object) -> Location:
    file.write(pickle.dumps(value))
    return file


def load(file: Location) -> Any:
    try:
        return pickle.loads(file.read())
    except FileNotFoundError:
        raise SettingsError(
            f"cache.dir: a worker on {socket.gethostname()} cannot see {file}. On a cluster, set "
            "it to a place that every node reaches, such as s3://bucket/cache."
        ) from None
