"""Scratch space that every node can reach, and that does not outlive its run."""

import hashlib
import os
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from cfr_ray.config.settings import CacheSettings, Settings
from cfr_ray.data.location import Location
from cfr_ray.errors import SettingsError
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release

_ELSEWHERE = "cache-dirs"
"""A folder of the home, with a note of each `cache.dir` that was used, for a purge to find."""
Value = TypeVar("Value")


class Cache:
    def __init__(self, home: Home, agent: str, settings: Settings) -> None:
        self._home = home = home.writable
        root = own = Location.of(settings.cache.dir or home.folder / "cache")
        self._elsewhere = str(root) if settings.cache.dir else None
        if settings.cache.dir:  # Other homes may share it.
            root /= _short(home.identity)
            # Only this machine's locks tell which of the runs are dead.
            own = root / _short(f"{socket.gethostname()}:{home.folder}")
        self._rows, self._checkpoints = own / "rows", root / "checkpoints" / agent
        self.kept = root / "kept" / agent
        """Weights and answers that belong to no release. Deleting them costs only time."""

    def checkpoints(self, domain: str) -> Location:
        """Trainable weights only. They stay after a failure, for the run that resumes."""
        return self._checkpoints / domain

    def answers(self, test_checksum: str) -> Location:
        return self.kept / f"test-answers-{test_checksum[:16]}"

    def comparison(self, key: str) -> Location:
        return self.kept / f"comparison-{key}"

    @contextmanager
    def scratch(self) -> Iterator[Location]:
        """A folder for rows and their encodings. They are the user's data, so it always goes."""
        self.clear_dead_runs()
        token = os.urandom(8).hex()
        with self._home.lock(f"run-{token}"):
            if self._elsewhere:
                note = Location.of(self._home.folder / _ELSEWHERE / _short(self._elsewhere))
                if not note.is_file():
                    note.write_whole(self._elsewhere.encode())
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


def caches_of(home: Home, agent: str, releases: Iterable[Release]) -> list[Cache]:
    """Return the home's own cache, those of these releases, and any other that a run has used."""
    folders = {release.manifest.settings.cache.dir for release in releases}
    folders |= {note.read_text() for note in (home.folder / _ELSEWHERE).glob("?" * 16)}
    return [Cache(home, agent, Settings(cache=CacheSettings(dir=f))) for f in folders | {None}]


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def save(file: Location, value: object) -> Location:
    file.write(pickle.dumps(value))
    return file


def keep(file: Location, value: object) -> None:
    """Save for a later run, which must never find half a file."""
    file.write_whole(pickle.dumps(value))


def kept_in(folder: Location) -> Iterator[Any]:
    return map(load, folder.entries()[0])


def once(file: Location, make: Callable[[], Value]) -> Value:
    if not file.is_file():
        keep(file, make())
    value: Value = load(file)
    return value


def load(file: Location) -> Any:
    with reachable():
        return pickle.loads(file.read())


@contextmanager
def reachable() -> Iterator[None]:
    """Around reading what another process wrote to the cache."""
    try:
        yield
    except FileNotFoundError as error:
        raise SettingsError(
            f"cache.dir: a worker on {socket.gethostname()} cannot see a file there ({error}). On "
            "a cluster, set it to a place that every node reaches, such as s3://bucket/cache."
        ) from None
