"""Compressed data files. They are unpacked to a temporary file, since the readers seek."""

import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import pyarrow as pa

from cfr_ray.data.location import Location
from cfr_ray.errors import DataError

MAX_RATIO, ALWAYS_ALLOWED = 200, 2**28
MAX_UNPACKED_UPLOAD = 2**32
_PIECE = 2**22
_READ_IN_PARTS = (".parquet", ".arrow", ".feather")
"""pyarrow asks for large parts of these, in an order that a buffer would not help."""


def _only_member(file: Any) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    if len(names := [name for name in names if not name.endswith("/")]) != 1:
        raise DataError(f"not one file: the archive holds {len(names)}. Unpack it first")
    return archive.open(names[0])


_OPENERS: dict[str, Callable[[Any], Any]] = {
    ".gz": partial(pa.CompressedInputStream, compression="gzip"),
    ".bz2": partial(pa.CompressedInputStream, compression="bz2"),
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
    ".xz": lzma.open,
    ".zip": _only_member,
}


def unpacked_name(file: Location) -> Location:
    return file.parent / file.stem if file.suffix in _OPENERS else file


@contextmanager
def opened(file: Location) -> Iterator[IO[bytes]]:
    with file.open() if file.suffix in _READ_IN_PARTS else file.open_buffered() as stored:
        if file.suffix not in _OPENERS:
            yield stored
            return
        limit = max(ALWAYS_ALLOWED, MAX_RATIO * file.size())
        with tempfile.TemporaryFile() as unpacked:
            try:
                stream = _OPENERS[file.suffix](stored)
                while piece := stream.read(_PIECE):
                    if unpacked.write(piece) and unpacked.tell() > limit:
                        raise DataError(
                            f"packed too tightly: it grows over {MAX_RATIO} times. Unpack it first"
                        )
                    if file.upload and unpacked.tell() > MAX_UNPACKED_UPLOAD:
                        raise DataError(f"too large: it grows over {MAX_UNPACKED_UPLOAD >> 30} GiB")
            except (
                lzma.LZMAError,
                zipfile.BadZipFile,
                zlib.error,
                EOFError,
                RuntimeError,
            ) as error:
                raise DataError(f"unreadable file: {error}") from None
            unpacked.seek(0)
            yield unpacked
