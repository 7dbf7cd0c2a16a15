"""A path on any of pyarrow's file systems."""

import io
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import IO
from urllib.parse import quote

import pyarrow as pa
from pyarrow import fs

from cfr_ray.errors import DataError

UPLOAD_FOLDER = "cfr-upload"
"""What is read from a folder of this name can reach nothing outside that folder."""
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx"}
_REQUEST_BYTES = 2**23


class _Buffered(io.BufferedReader):
    def read1(self, size: int | None = -1, /) -> bytes:
        """Text is read through this, and the inherited one never fills the buffer."""
        return self.read(size)


@dataclass(frozen=True, order=True)
class Location:
    path: str
    scheme: str = ""
    """Empty for this machine's disk."""
    options: str = ""
    """The query of the URI, such as `endpoint_override=…`."""
    upload: str = field(default="", compare=False, repr=False)
    """If it was reached from an upload, that folder. Beyond it, nothing exists or opens."""

    @classmethod
    def of(cls, uri: str | os.PathLike[str]) -> "Location":
        text = os.fspath(uri).removeprefix("file://")
        scheme, separator, rest = text.partition("://")
        if not separator:
            path = os.path.abspath(os.path.expanduser(text))
            above, found, _ = f"{path}/".partition(f"/{UPLOAD_FOLDER}/")
            return cls(path, upload=f"{above}/{UPLOAD_FOLDER}" if found else "")
        if scheme.lower() in ("http", "https"):
            raise DataError(f"web address: {text} is not fetched. Download it first")
        path, _, options = rest.partition("?")
        if "@" in path.partition("/")[0] and scheme in ("s3", "gs", "gcs"):
            raise DataError("credentials in a URI would be stored. Put them in the environment")
        return cls(path.rstrip("/"), scheme.lower(), options)

    def __str__(self) -> str:
        if not self.scheme:
            return self.path
        return f"{self.scheme}://{self.path}{'?' if self.options else ''}{self.options}"

    def __truediv__(self, name: str) -> "Location":
        return self._at(posixpath.normpath(posixpath.join(self.path, name)))

    def linked(self, uri: str) -> "Location":
        """Return a place that this file names. An upload's files stay within their upload."""
        return replace(Location.of(uri), upload=self.upload)

    @property
    def is_out_of_reach(self) -> bool:
        """Whether an upload has named a place outside itself. An upload holds no links."""
        is_inside = not self.scheme and f"{self.path}/".startswith(f"{self.upload}/")
        return bool(self.upload) and not is_inside

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    @property
    def parent(self) -> "Location":
        return self._at(posixpath.dirname(self.path) or self.path)

    @property
    def resolved(self) -> tuple[fs.FileSystem, str]:
        """The file system, and this path as it spells it."""
        if self.is_out_of_reach:
            raise PermissionError("it is outside the upload")
        if not self.scheme:
            return _LOCAL, self.path
        top, _, rest = self.path.partition("/")
        system, root = _file_system(f"{self.scheme}://{quote(top, ':@')}/?{self.options}")
        return system, posixpath.join(root, rest).rstrip("/")

    def is_file(self) -> bool:
        return bool(self._info().type == fs.FileType.File)

    def is_folder(self) -> bool:
        return bool(self._info().type == fs.FileType.Directory)

    def size(self) -> int:
        return int(self._info().size)

    def entries(self) -> tuple[list["Location"], list["Location"]]:
        """A folder's files and folders in name order, without what desktops leave behind."""
        system, path = self.resolved
        found = [
            (self / info.base_name, info.type == fs.FileType.Directory)
            for info in system.get_file_info(fs.FileSelector(path, allow_not_found=True))
            if not info.base_name.startswith((".", "~$")) and info.base_name.lower() not in _CLUTTER
        ]
        found.sort()
        return [e for e, folder in found if not folder], [e for e, folder in found if folder]

    def open(self) -> pa.NativeFile:
        system, path = self.resolved
        return system.open_input_file(path)

    def open_buffered(self) -> IO[bytes]:
        """For a reader that takes small pieces, each of which would be a request to a bucket."""
        file: IO[bytes] = _Buffered(self.open(), _REQUEST_BYTES) if self.scheme else self.open()
        return file

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def create(self) -> pa.NativeFile:
        system, path = self.resolved
        if not self.scheme:
            system.create_dir(posixpath.dirname(path))
        return system.open_output_stream(path, compression=None)

    def write(self, data: bytes) -> None:
        with self.create() as file:
            file.write(data)

    def write_whole(self, data: bytes) -> None:
        """Write under a hidden name and then rename, so that no reader finds half a file."""
        draft = self.parent / f".{self.name}"
        draft.write(data)
        system, path = draft.resolved
        system.move(path, self.resolved[1])

    def delete_file(self) -> None:
        system, path = self.resolved
        system.delete_file(path)

    def delete_folder(self) -> None:
        system, path = self.resolved
        with suppress(FileNotFoundError):
            system.delete_dir(path)

    def _info(self) -> fs.FileInfo:
        if self.is_out_of_reach:
            return fs.FileInfo(self.path, fs.FileType.NotFound)
        system, path = self.resolved
        return system.get_file_info(path)

    def _at(self, path: str) -> "Location":
        return Location(path, self.scheme, self.options, self.upload)


_LOCAL = fs.LocalFileSystem()


@lru_cache(64)
def _file_system(uri: str) -> tuple[fs.FileSystem, str]:
    try:
        system, root = fs.FileSystem.from_uri(uri.removesuffix("?"))
    except (pa.ArrowException, OSError, ImportError, ValueError) as error:
        raise DataError(f"unreachable file system: {uri.removesuffix('?')} ({error})") from None
    return system, root
