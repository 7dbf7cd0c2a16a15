"""Reading an upload's form, whose file goes to disk as it arrives."""

import asyncio
from dataclasses import dataclass, field
from typing import IO

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from cfr_ray.serving.api.body import invalid
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.uploads import Uploads

MAX_FILE_BYTES = 512 * 2**20
_MAX_OTHER_BYTES = 2**14
"""For all of the form's headers and other fields."""


@dataclass
class Form:
    file_name: str | None = None
    size: int = 0
    fields: dict[str, bytes] = field(default_factory=dict)


class _Parts:
    """Takes the parser's pieces. Those of the part named `file` go to `out`."""

    def __init__(self, out: IO[bytes]) -> None:
        self.form, self.is_whole = Form(), False
        self._out, self._other_bytes = out, 0
        self._header, self._name = b"", ""

    def on_header(self, data: bytes, start: int, end: int) -> None:
        self._count(end - start)
        self._header += data[start:end]

    def on_header_end(self) -> None:
        header, self._header = self._header, b""
        if not header.lower().startswith(b"content-disposition"):
            return
        options = parse_options_header(header[len(b"content-disposition") :])[1]
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name == "file":
            if self.form.file_name is not None:
                raise invalid("file", "send one file at a time, or a zip")
            self.form.file_name = options.get(b"filename", b"").decode(errors="replace")

    def on_part_begin(self) -> None:
        self._name = ""

    def on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self.form.size += self._out.write(data[start:end])
            if self.form.size > MAX_FILE_BYTES:
                raise _too_large()
        else:
            self._count(end - start)
            self.form.fields[self._name] = self.form.fields.get(self._name, b"") + data[start:end]

    def on_end(self) -> None:
        self.is_whole = True

    def _count(self, size: int) -> None:
        self._other_bytes += size
        if self._other_bytes > _MAX_OTHER_BYTES:
            raise invalid("The form", f"all but its file must fit in {_MAX_OTHER_BYTES:,} bytes")


async def read_form(request: Request, uploads: Uploads, out: IO[bytes]) -> Form:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        message = "Send a form. With curl: -F purpose=fine-tune -F file=@train.jsonl"
        raise ApiError(415, "unsupported_media_type", message)
    parts = _Parts(out)
    try:
        parser = MultipartParser(
            options[b"boundary"],
            {
                "on_part_begin": parts.on_part_begin,
                "on_header_field": parts.on_header,
                "on_header_value": parts.on_header,
                "on_header_end": parts.on_header_end,
                "on_part_data": parts.on_data,
                "on_end": parts.on_end,
            },
        )

        async def take(chunk: bytes) -> None:
            await asyncio.to_thread(parser.write, chunk)

        await uploads.stream(request, take, MAX_FILE_BYTES + 2 * _MAX_OTHER_BYTES, _too_large())
    except FormParserError as error:
        raise invalid("The form", f"it cannot be read ({error!s:.200})") from None
    if not parts.is_whole:
        raise invalid("The form", "it is cut short")
    return parts.form


def _too_large() -> ApiError:
    return ApiError(413, "file_too_large", f"The file is over {MAX_FILE_BYTES >> 20} MiB.", "file")
