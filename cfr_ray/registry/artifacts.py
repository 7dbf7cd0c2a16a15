"""Folders of files, stored once under their checksum."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import StorageError


def checksum(files: Files) -> str:
    """The SHA-256 of what `sha256sum *` prints in the artifact's folder."""
    lines = (f"{hashlib.sha256(files[name]).hexdigest()}  {name}\n" for name in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


class Shelf(Protocol):
    """A tree of folders, each written whole."""

    def read(self, path: str) -> Files: ...
    def write(self, path: str, files: Files) -> None: ...
    def names(self, path: str) -> list[str]: ...
    def delete(self, path: str) -> None: ...


@dataclass(frozen=True)
class DiskShelf:
    """Used in place of MLflow's own local store, which neither syncs nor writes atomically."""

    root: Path

    def read(self, path: str) -> Files:
        return _read_folder(self.root / path)

    def write(self, path: str, files: Files) -> None:
        target = self.root / path
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f"draft-{os.urandom(8).hex()}")
        try:
            draft.mkdir()
            for name, data in files.items():
                (draft / name).write_bytes(data)
                _sync(draft / name)
            _sync(draft)
            self.delete(path)
            draft.rename(target)
            _sync(target.parent)
        except OSError as error:
            error.filename = error.filename or str(target)  # A failed write names no file.
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def names(self, path: str) -> list[str]:
        return sorted(entry.name for entry in (self.root / path).glob("*"))

    def delete(self, path: str) -> None:
        if (self.root / path).exists():
            shutil.rmtree(self.root / path)


@dataclass(frozen=True)
class MlflowShelf:
    """The artifact store of a tracking server."""

    root: str
    tracking_uri: str

    def read(self, path: str) -> Files:
        with self._repository() as repository, tempfile.TemporaryDirectory() as folder:
            return _read_folder(Path(repository.download_artifacts(path, folder)))

    def write(self, path: str, files: Files) -> None:
        with self._repository() as repository, tempfile.TemporaryDirectory() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            repository.log_artifacts(folder, path)

    def names(self, path: str) -> list[str]:
        with self._repository() as repository:
            return sorted(Path(info.path).name for info in repository.list_artifacts(path))

    def delete(self, path: str) -> None:
        with self._repository() as repository:
            repository.delete_artifacts(path)

    @contextmanager
    def _repository(self) -> Iterator[Any]:
        from mlflow.exceptions import MlflowException
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        try:
            yield get_artifact_repository(self.root, tracking_uri=self.tracking_uri)
        except MlflowException as error:
            raise OSError(error.message) from error


@dataclass(frozen=True)
class Artifacts:
    shelf: Shelf
    folder: str

    def write(self, files: Files) -> str:
        """Store these files unless they are there and whole, and return their checksum."""
        digest = checksum(files)
        if digest not in self.checksums() or self.fault(digest, "an artifact"):
            self.shelf.write(f"{self.folder}/{digest}", files)
        return digest

    def read(self, digest: str, what: str) -> Files:
        try:
            files = self.shelf.read(f"{self.folder}/{digest}")
        except OSError as error:
            raise StorageError(f"Cannot read {what} (artifact {digest}): {error}") from None
        if checksum(files) != digest:
            raise StorageError(
                f"The files of {what} are damaged: artifact {digest} "
                f"({', '.join(sorted(files))}) does not match its checksum."
            )
        return files

    def weights(self, digest: str, what: str) -> Weights:
        return Weights(digest, partial(self.read, digest, what))

    def checksums(self) -> list[str]:
        return self.shelf.names(self.folder)

    def delete(self, digest: str) -> None:
        self.shelf.delete(f"{self.folder}/{digest}")

    def fault(self, digest: str, what: str) -> str | None:
        """Why it cannot be read, if it cannot."""
        try:
            self.read(digest, what)
        except StorageError as error:
            return f"{str(error).rstrip('.')}."
        return None


def _read_folder(folder: Path) -> Files:
    # A file browser may have left its own hidden files there.
    files = (file for file in folder.iterdir() if not file.name.startswith("."))
    return {file.name: file.read_bytes() for file in files}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
