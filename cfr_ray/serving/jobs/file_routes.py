"""`/v1/files`, as OpenAI's client sends it."""

import time
from asyncio import Semaphore, to_thread
from collections import defaultdict
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, JSONResponse, Response

from cfr_ray.errors import DataError
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.api.body import invalid, unsupported
from cfr_ray.serving.jobs.admission import admitted
from cfr_ray.serving.jobs.files import StoredFile, no_such_file
from cfr_ray.serving.jobs.form import Form, read_form
from cfr_ray.serving.jobs.paging import page
from cfr_ray.serving.jobs.queue import JobQueue
from cfr_ray.serving.jobs.unpacking import name_on_disk
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.uploads import Uploads

MAX_KEPT_FILES, MAX_KEPT_BYTES = 1000, 4 * 2**30
"""For each key. The uploads that are open when it reaches a limit may still end."""
_UPLOADS_AT_ONCE = 4
_PURPOSE = "fine-tune"
_ANCHOR, _SECONDS = "expires_after[anchor]", "expires_after[seconds]"


def file_routes(gate: Gate, jobs: JobQueue | None, uploads: Uploads) -> APIRouter:
    router = APIRouter(prefix="/v1/files")
    turns = defaultdict[str | None, Semaphore](lambda: Semaphore(_UPLOADS_AT_ONCE))

    @router.post("")
    async def create(request: Request) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue), turns[caller.name]:
            _require_room(await to_thread(queue.files.all), caller)
            with queue.files.folders.new() as folder:
                with queue.files.content(folder.name).open("wb") as out:
                    form = await read_form(request, uploads, out)
                file = _stored(folder.name, form, caller)
                queue.files.folders.write(file.id, file)
            return JSONResponse(_shown(file))

    @router.get("")
    async def list_files(request: Request) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            query = request.query_params
            if (order := query.get("order") or "desc") not in ("asc", "desc"):
                raise invalid("order", "should be asc or desc")
            files = await to_thread(queue.files.all)
            is_asked = (query.get("purpose") or _PURPOSE) == _PURPOSE
            shown = [_shown(file) for file in files if is_asked and _may_see(caller, file)]
            return JSONResponse(page(shown[:: 1 if order == "asc" else -1], query, 10_000))

    @router.get("/{identity}")
    async def retrieve(request: Request, identity: str) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            return JSONResponse(_shown(file_of(caller, queue, identity)))

    @router.get("/{identity}/content")
    async def content(request: Request, identity: str) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            file = file_of(caller, queue, identity)
            path = queue.files.content(file.id)
            return FileResponse(path, media_type="application/octet-stream", filename=file.name)

    @router.delete("/{identity}")
    async def delete(request: Request, identity: str) -> Response:
        async with admitted(request, gate, jobs) as (caller, queue):
            await to_thread(queue.delete_file, file_of(caller, queue, identity).id)
            return JSONResponse({"id": identity, "object": "file", "deleted": True})

    return router


def file_of(caller: Caller, queue: JobQueue, identity: str) -> StoredFile:
    """Return a file. To a caller who may not see it, it does not exist."""
    if not _may_see(caller, file := queue.files.get(identity)):
        raise no_such_file(identity)
    return file


def _may_see(caller: Caller, file: StoredFile) -> bool:
    """A file belongs to no domain yet, so a key with domains sees only those that it sent."""
    return caller.domains is None or file.owner == caller.name


def _require_room(files: list[StoredFile], caller: Caller) -> None:
    sizes = [file.size for file in files if file.owner == caller.name]
    if len(sizes) >= MAX_KEPT_FILES or sum(sizes) >= MAX_KEPT_BYTES:
        message = (
            f"The server keeps {MAX_KEPT_FILES:,} files or {MAX_KEPT_BYTES >> 30} GiB for a key, "
            "and this one has reached that. Delete some with DELETE /v1/files/ID."
        )
        raise ApiError(400, "too_many_files", message, "file")


def _stored(identity: str, form: Form, caller: Caller) -> StoredFile:
    fields = {name: value.decode(errors="replace") for name, value in form.fields.items()}
    for name in sorted(fields.keys() - {"purpose", _ANCHOR, _SECONDS}):
        raise unsupported(name[:100], "is no field of an upload")
    if fields.get("purpose") != _PURPOSE:
        raise invalid("purpose", f"this server takes files only for {_PURPOSE}")
    if form.file_name is None or not form.size:
        raise invalid("file", "it is missing or empty")
    try:
        name_on_disk(form.file_name)
    except DataError as error:
        raise invalid("file", error) from None
    return StoredFile(
        id=identity,
        name=form.file_name or "upload",
        size=form.size,
        owner=caller.name,
        expires=_expiry(fields),
    )


def _expiry(fields: dict[str, str]) -> float | None:
    if _SECONDS not in fields and _ANCHOR not in fields:
        return None
    seconds = fields.get(_SECONDS, "")
    if fields.get(_ANCHOR) != "created_at" or not (seconds.isdecimal() and len(seconds) < 10):
        raise invalid("expires_after", "should have the anchor created_at, and whole seconds")
    return time.time() + int(seconds)


def _shown(file: StoredFile) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": int(file.created),
        "expires_at": file.expires and int(file.expires),
        "filename": file.name,
        "purpose": _PURPOSE,
        "status": "processed",
        "status_details": None,
    }
