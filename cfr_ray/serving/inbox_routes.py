"""`/inbox`, and the two routes that its page reads."""

import asyncio
import base64
import io
import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from cfr_ray.data.images import Picture
from cfr_ray.errors import CfrError
from cfr_ray.feedback.inbox.commands import Commands
from cfr_ray.feedback.log.lines import IMAGE_NAME
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.releases import open_reader
from cfr_ray.serving import playground
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.api.body import invalid
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.request_log import RequestLog, require_log

if TYPE_CHECKING:
    from cfr_ray.feedback.inbox.drift import Limits
    from cfr_ray.feedback.inbox.sorting import SortedCases

logger = logging.getLogger("ray.serve")
Result = TypeVar("Result")
LISTED, MOST_LISTED = 200, 20_000
_PREVIEW_PIXELS = 768
_PRIVATE = {"Cache-Control": "no-store"}


def inbox_routes(log: RequestLog | None, home: Home | None, gate: Gate) -> APIRouter:
    router, limits = APIRouter(), dict[str, "Limits"]()
    # By the domains of a key, the images of the requests that it may see.
    visible_images: dict[frozenset[str], set[str]] = {}
    # One thread, so that reviewers cannot crowd out the ingress's other work.
    thread = ThreadPoolExecutor(1, "inbox")

    async def aside(action: Callable[..., Result], *arguments: object) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(thread, action, *arguments)
        except CfrError as error:
            logger.warning("The inbox cannot be read: %s", error)
            message = "The inbox cannot be read. The server's output has the cause."
            raise ApiError(503, "inbox_unavailable", message) from None

    def sort(kept: RequestLog, caller: Caller) -> tuple["SortedCases", Release]:
        from cfr_ray.feedback.inbox.sorting import sort_cases  # scikit-learn is slow to import.

        assert home is not None
        release = open_reader(home, kept.agent).release("challenger")
        found = sort_cases(kept.writer.folder, kept.agent, release, None, limits, caller)
        if caller.domains is not None:
            names = {name for case in found.everything for name in case.request.images}
            visible_images[caller.domains] = names
        return found, release

    def contents(kept: RequestLog, caller: Caller, most: int) -> Response:
        from cfr_ray.feedback.inbox.listing import listing

        assert home is not None
        found, release = sort(kept, caller)
        # The commands read the whole log, so they are not for a key with domains.
        commands = Commands(kept.writer.folder.root, release, partial(home.command, kept.agent))
        body = listing(found, most, commands if caller.domains is None else None)
        return JSONResponse(body, 200, _PRIVATE)

    def preview(kept: RequestLog, caller: Caller, name: str) -> str:
        if not re.fullmatch(IMAGE_NAME, name):
            raise _no_image()
        if caller.domains is not None:
            if caller.domains not in visible_images:  # Another ingress gave the lists.
                sort(kept, caller)
            if name not in visible_images[caller.domains]:
                raise _no_image()
        return _as_jpeg(kept, name)

    @router.get("/inbox")
    async def page(request: Request) -> Response:
        """It holds no data. A refusal has it as its body, since it is where the key is typed."""
        response = playground.file_response(playground.INBOX)
        try:
            await gate.admit(request, "feedback")
            require_log(log)
        except ApiError as error:
            response.status_code = error.status
        return response

    @router.get("/v1/inbox")
    async def inbox(request: Request, most: str = str(LISTED)) -> Response:
        caller, kept = await gate.admit(request, "feedback"), require_log(log)
        if not (re.fullmatch(r"[0-9]{1,5}", most) and 1 <= int(most) <= MOST_LISTED):
            raise invalid("most", f"give a whole number from 1 to {MOST_LISTED}")
        await kept.flushed()
        return await aside(contents, kept, caller, int(most))

    @router.get("/v1/inbox/images/{name}")
    async def image(request: Request, name: str) -> Response:
        caller, kept = await gate.admit(request, "feedback"), require_log(log)
        return JSONResponse({"uri": await aside(preview, kept, caller, name)}, 200, _PRIVATE)

    return router


def _no_image() -> ApiError:
    return ApiError(404, "image_not_found", "The log does not have this image.")


def _as_jpeg(log: RequestLog, name: str) -> str:
    """Return a logged image as a data URI. A browser shows neither TIFF nor DICOM."""
    try:
        image = Picture(name, log.writer.folder.image(name).read()).load()
    except (OSError, CfrError):
        raise _no_image() from None
    image.thumbnail((_PREVIEW_PIXELS, _PREVIEW_PIXELS))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
