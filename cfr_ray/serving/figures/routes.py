"""`/v1/tasks`, which the page draws."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.figures.counts import TaskCounts
from cfr_ray.serving.figures.history import TaskHistory
from cfr_ray.serving.protocol import ApiError


def figure_routes(gate: Gate, history: TaskHistory | None, promised: float) -> APIRouter:
    """`history` is None on a server with no teacher. `promised` is `teacher.agreement`."""
    router = APIRouter()

    @router.get("/v1/tasks")
    async def tasks(request: Request) -> Response:
        caller = await gate.admit(request, "feedback", is_public=True)
        if history is None:
            message = "This server has no teacher. Start it with --teacher URL."
            raise ApiError(404, "no_teacher", message)
        data = [_described(*task) for task in history.tasks(caller.reaches).items()]
        body = {"object": "list", "promised_agreement": promised, "data": data}
        return JSONResponse(body, headers={"Cache-Control": "no-store"})

    return router


def _described(name: str, task: TaskCounts) -> dict[str, Any]:
    periods = sorted(task.periods.items())
    return {
        "id": name,
        "share_here": task.share_here,
        "latest_requests": len(task.latest_here),
        "agreement": task.agreement,
        "latest_audits": len(task.latest_audits),
        "has_token_counts": bool(task.latest_usage),
        "total": task.total.model_dump(),
        "period_seconds": task.period_seconds,
        "periods": [{"began": began, **counts.model_dump()} for began, counts in periods],
    }
