"""`/inbox`, and the two routes that its page reads."""

import asyncio
import base64
import io
import logging
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from cfr_ray.data.images import Picture
from cfr_ray.errors import CfrError
from cfr_ray.feedback.log.lines import IMAGE_NAME
from cfr_ray.registry.home import Home
from cfr_ray.registry.releases import open_reader
from cfr_ray.serving import playground
from cfr_ray.serving.guards import check_reviewer
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.request_log import RequestLog, require_log

if TYPE_CHECKING:
    from cfr_ray.feedback.inbox.cases import Case
    from cfr_ray.feedback.inbox.drift import Limits

logger = logging.getLogger("ray.serve")
Result = TypeVar("Result")
MOST_LISTED = 200
_PREVIEW_PIXELS = 768
_PRIVATE = {"Cache-Control": "no-store"}


def inbox_routes(log: RequestLog | None, home: Home | None, key_digest: bytes | None) -> APIRouter:
    router, limits = APIRouter(), dict[str, "Limits"]()
    # One thread, so that reviewers cannot crowd out the ingress's other work.
    thread = ThreadPoolExecutor(1, "inbox")

    def allowed(request: Request) -> RequestLog:
        check_reviewer(request, key_digest)
        return require_log(log)

    async def aside(action: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(thread, action, *arguments)

    @router.get("/inbox")
    async def page(request: Request) -> Response:
        """It holds no data. A refusal has it as its body, since it is where the key is typed."""
        response = playground.file_response(playground.INBOX)
        try:
            allowed(request)
        except ApiError as error:
            response.status_code = error.status
        return response

    @router.get("/v1/inbox")
    async def inbox(request: Request) -> Response:
        kept = allowed(request)
        await kept.flushed()
        try:
            return await aside(_contents, kept, home, limits)
        except CfrError as error:
            logger.warning("The inbox cannot be read: %s", error)
            message = "The inbox cannot be read. The server's output has the cause."
            raise ApiError(503, "inbox_unavailable", message) from None

    @router.get("/v1/inbox/images/{name}")
    async def image(request: Request, name: str) -> Response:
        return JSONResponse({"uri": await aside(_preview, allowed(request), name)}, 200, _PRIVATE)

    return router


def _contents(log: RequestLog, home: Home, limits: dict[str, "Limits"]) -> Response:
    """What `cfr inbox` gives, with the requests to go through and each domain's answers."""
    from cfr_ray.feedback.inbox.sorting import sort_cases  # scikit-learn takes seconds to import.

    release = open_reader(home, log.agent).release("challenger")
    found = sort_cases(log.writer.folder, log.agent, release, known_limits=limits)
    lists = {
        "doubtful": found.doubtful,
        **{name: sorted(cases, key=_is_labelled) for name, cases in found.groups.items()},
        "corrections": [case for cases in found.corrections.values() for case in cases],
    }
    answers = {name: own.labels for name, own in found.experts.readout.items()}
    more = {
        "lists": {name: [*map(_item, cases[:MOST_LISTED])] for name, cases in lists.items()},
        "answers": answers,
    }
    return JSONResponse(found.summary().model_dump(mode="json") | more, 200, _PRIVATE)


def _is_labelled(case: "Case") -> bool:
    return bool(case.answer)


def _item(case: "Case") -> dict[str, Any]:
    shown = {"id", "index", "turns", "images", "expert", "answer", "calls", "confidence", "release"}
    said = {"domain": case.domain, "label": case.answer, "reason": case.doubt}
    return case.request.model_dump(mode="json", include=shown) | said


def _preview(log: RequestLog, name: str) -> str:
    """As a JPEG, since a browser shows neither TIFF nor DICOM."""
    missing = ApiError(404, "image_not_found", "The log does not have this image.")
    if not re.fullmatch(IMAGE_NAME, name):
        raise missing
    try:
        image = Picture(name, log.writer.folder.image(name).read()).load()
    except (OSError, CfrError):
        raise missing from None
    image.thumbnail((_PREVIEW_PIXELS, _PREVIEW_PIXELS))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
