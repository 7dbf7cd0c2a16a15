"""Where an agent lives: a folder with an embedded MLflow store, or a tracking server."""

import fcntl
import hashlib
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from cfr_ray.config.command_line import spell_command
from cfr_ray.data.job_folder import refuse_temporary
from cfr_ray.errors import InputError

EXPORT_FILE = "export.json"


@dataclass(frozen=True)
class Home:
    folder: Path
    """With a tracking server, it holds only locks and caches."""
    server: str | None = None

    @classmethod
    def find(cls, explicit: str | os.PathLike[str] | None = None) -> "Home":
        server = os.environ.get("MLFLOW_TRACKING_URI")
        if explicit is None and server:
            return cls.of_server(server)
        given = os.fspath(explicit or os.environ.get("CFR_HOME") or "cfr-home")
        folder = Path(given).expanduser().resolve()
        if "://" in given or (folder.exists() and not folder.is_dir()):
            raise InputError(
                f"{given} cannot be a home: a home is a folder on this machine. For a tracking "
                "server, set MLFLOW_TRACKING_URI."
            )
        refuse_temporary(folder, "The home", "Set MLFLOW_TRACKING_URI, or give an absolute --home.")
        return cls(folder)

    @classmethod
    def of_server(cls, uri: str) -> "Home":
        return cls(_state_folder(uri), uri)

    @property
    def database(self) -> Path:
        return self.folder / "mlflow.db"

    @property
    def identity(self) -> str:
        """The same for every process that uses this home, on any machine."""
        return self.server.rstrip("/") if self.server else f"{socket.gethostname()}:{self.folder}"

    @property
    def is_export(self) -> bool:
        return (self.folder / EXPORT_FILE).is_file() and not self.database.exists()

    @property
    def writable(self) -> "Home":
        """Where locks and caches go. An export is never written to."""
        return Home(_state_folder(str(self.folder))) if self.is_export else self

    def options(self, agent: str) -> list[str]:
        """Return the options with which a command reaches an agent of this home."""
        return ["--agent", agent, *([] if self.server else ["--home", str(self.folder)])]

    def command(self, agent: str, *words: object) -> str:
        """Return a command that reaches an agent of this home when it is pasted."""
        return spell_command(*words, *self.options(agent))

    def has_lock(self, name: str) -> bool:
        """Return whether this lock has ever been taken on this machine."""
        return (self.folder / "locks" / name).exists()

    def create(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # Keeps a home of any name out of git, and out of what `ray job submit` uploads.
            if not any(self.folder.iterdir()):
                (self.folder / ".gitignore").write_text("*\n")
            (self.folder / "locks").mkdir(exist_ok=True)
        except (PermissionError, NotADirectoryError) as error:
            raise InputError(f"{self.folder} cannot be a home: {error.strerror}.") from None

    @contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[bool]:
        """Hold a lock that the system releases when its holder dies. Yield whether it is held."""
        self.create()
        with open(self.folder / "locks" / name, "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
            except BlockingIOError:
                held = False
            yield held


def _state_folder(owner: str) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()
    return caches / "cfr-ray" / hashlib.sha256(owner.encode()).hexdigest()[:16]
