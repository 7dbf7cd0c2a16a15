"""Putting an uploaded file where a job reads it, and unpacking it if it is a zip."""

import os
import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from cfr_ray.data.containers.compression import ALWAYS_ALLOWED, MAX_RATIO, MAX_UNPACKED_UPLOAD
from cfr_ray.data.containers.formats import READERS, is_data
from cfr_ray.data.location import Location
from cfr_ray.errors import DataError

MAX_MEMBERS = 200_000
_ENTRY_MARK = b"PK\x01\x02"
_MAX_DEPTH = 32
_MAX_NAME_BYTES = 200


def name_on_disk(name: str) -> str:
    """Return the name under which `learn` reads a file, or refuse a kind that it cannot read."""
    plain = name.replace("\\", "/").rpartition("/")[2].lstrip(".") or "upload"
    if len(plain.encode(errors="replace")) > _MAX_NAME_BYTES or not plain.isprintable():
        raise DataError(f"{name!r:.80}: give the file a short, printable name.")
    file = Location(f"/{plain}")
    if not file.suffix:  # OpenAI's client gives bytes no name, and OpenAI takes only JSON lines.
        return f"{plain}.jsonl"
    if not (file.suffix == ".zip" or is_data(file)):
        raise DataError(f"{plain}: not a data file. Use {', '.join(READERS)} or a .zip.")
    return plain


def place(content: Path, name: str, folder: Path) -> Path:
    """Put a file into a new folder, and return the file or folder for `learn` to read."""
    folder.mkdir()
    name = name_on_disk(name)
    if not name.lower().endswith(".zip"):
        os.link(content, folder / name)
        return folder / name
    try:
        _refuse_many_entries(content)
        with zipfile.ZipFile(content) as archive:
            _unpack(archive, content.stat().st_size, folder)
    except DataError as error:
        raise DataError(f"{name}: {error}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise DataError(f"{name}: not a readable zip ({error!s:.200}).") from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise DataError(f"{name}: two of its entries have the same path.") from None
    files, folders = Location.of(folder).entries()
    return Path(folders[0].path) if len(folders) == 1 and not files else folder


def _refuse_many_entries(content: Path) -> None:
    """Count the entries by their mark, since zipfile builds an object for each as it opens."""
    with content.open("rb") as file:
        pieces = iter(lambda: file.read(2**22), b"")
        if sum(piece.count(_ENTRY_MARK) for piece in pieces) > MAX_MEMBERS:
            raise DataError(f"it has over {MAX_MEMBERS:,} entries")


def _unpack(archive: zipfile.ZipFile, packed_size: int, folder: Path) -> None:
    members = [member for member in archive.infolist() if not member.is_dir()]
    # zipfile reads no more of a member than the size that it declares.
    limit = min(MAX_UNPACKED_UPLOAD, max(ALWAYS_ALLOWED, MAX_RATIO * packed_size))
    if sum(member.file_size for member in members) > limit:
        raise DataError(f"it unpacks to over {limit >> 20:,} MiB")
    paths = [_checked_path(member) for member in members]
    for member, path in zip(members, paths, strict=True):
        (target := folder / path).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, target.open("xb") as out:
            shutil.copyfileobj(source, out)


def _checked_path(member: zipfile.ZipInfo) -> PurePosixPath:
    path, shown = PurePosixPath(member.filename.replace("\\", "/")), f"{member.filename!r:.200}"
    if path.is_absolute() or ".." in path.parts:
        raise DataError(f"{shown} points outside the zip")
    sizes = [len(part.encode(errors="replace")) for part in path.parts]
    if len(sizes) > _MAX_DEPTH or max(sizes, default=0) > 255 or sum(sizes) > 1000:
        raise DataError(f"the path {shown} is too long")
    if stat.S_ISLNK(member.external_attr >> 16):
        raise DataError(f"{shown} is a link. Put the file itself in the zip")
    if member.flag_bits & 1:
        raise DataError(f"{shown} is encrypted")
    # zipfile sets no bound on what one read of the other methods unpacks to.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise DataError(f"{shown} is not packed with deflate, the usual method")
    return path
