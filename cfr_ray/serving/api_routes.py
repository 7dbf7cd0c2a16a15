"""The routes that answer questions, take feedback, and list the models and metrics."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST

from cfr_ray.inference.expert_set import AUTO, BASE
from cfr_ray.serving import guards
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.access.gate import Gate
from cfr_ray.serving.answering import Answering, Asking, asked_by, while_connected
from cfr_ray.serving.api.body import parse
from cfr_ray.serving.api.chat import ChatBody
from cfr_ray.serving.api.classify import ClassifyBody
from cfr_ray.serving.api.completions import CompletionBody
from cfr_ray.serving.api.feedback import FeedbackBody
from cfr_ray.serving.api.responses import ResponseBody
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.metrics import render_tasks
from cfr_ray.serving.protocol import ApiError, Question, ReplicaState, no_release
from cfr_ray.serving.request_log import Exchange, RequestLog, require_log
from cfr_ray.serving.uploads import Uploads

if TYPE_CHECKING:
    from cfr_ray.serving.takeover.service import Takeover


def api_routes(
    dispatcher: Dispatcher,
    uploads: Uploads,
    log: RequestLog | None,
    gate: Gate,
    takeover: "Takeover | None",
) -> APIRouter:
    api, answering = APIRouter(), Answering(dispatcher, log)

    async def answer(request: Request, kind: type[Asking]) -> Response:
        caller, arrived = await gate.admit(request, "ask"), time.time()
        if takeover is None:  # Otherwise the teacher may answer what the replicas have no room for.
            dispatcher.check_room()
        content, path = await uploads.read(request), request.scope["route"].path
        key, unread = _key_of(caller, request), Question((), AUTO)
        exchange = Exchange("", path, unread, (), key, caller, arrived, gate.user_secret)
        if takeover:
            return await while_connected(request, takeover.answer(kind, content, exchange))
        body = parse(kind, content)
        exchange = replace(exchange, question=asked_by(caller, body.question()))
        return await while_connected(request, answering.answer(body, exchange))

    async def ready_states() -> list[ReplicaState]:
        if not (states := await dispatcher.recent_states()):
            raise ApiError(503, "no_replica", "No replica is ready. Try again.")
        if not (readout := [state for state in states if state.release]):
            raise no_release(states[0].problems)
        return readout

    async def model_list(request: Request) -> list[dict[str, Any]]:
        caller = await gate.admit(request, "ask")
        return _models(min(await ready_states(), key=lambda state: state.release or 0), caller)

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody)

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody)

    @api.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await answer(request, ResponseBody)

    @api.post("/v1/classify")
    async def classify(request: Request) -> Response:
        return await answer(request, ClassifyBody)

    @api.post("/v1/route")
    async def route(request: Request) -> Response:
        caller = await gate.admit(request, "ask")
        dispatcher.check_room()
        question = asked_by(caller, parse(ChatBody, await uploads.read(request)).question())
        routes = await dispatcher.whole(replace(question, route_only=True, n=1))
        return JSONResponse(routes[0].cfr)

    @api.post("/v1/feedback")
    async def feedback(request: Request) -> Response:
        caller = await gate.admit(request, "feedback", is_public=True)
        content, kept = await uploads.read(request), require_log(log)
        body = parse(FeedbackBody, content)
        reply = kept.reply_of(body.logged_id)
        states = await ready_states() if body.expert else []
        await kept.require_seen(caller, body.logged_id, body.index or 0)
        experts = {name for state in states for name in state.names(caller.reaches)}
        experts.update(filter(caller.reaches, takeover.tasks) if takeover else ())
        said = body.feedback(kept.agent, reply, experts).model_copy(update={"key": caller.name})
        await kept.keep_feedback(said, _key_of(caller, request))
        dispatcher.metrics.judged(reply.release, said)
        return JSONResponse({"id": body.id, "object": "feedback", "release": reply.release})

    @api.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": await model_list(request)})

    @api.get("/v1/models/{name}")
    async def model(request: Request, name: str) -> Response:
        for each in await model_list(request):
            if each["id"] == name:
                return JSONResponse(each)
        raise ApiError(404, "model_not_found", f"No expert is named {name!r:.120}.", "model")

    @api.get("/metrics")
    async def metrics(request: Request) -> Response:
        caller = await gate.admit(request, "admin", is_public=True)
        if caller.name and caller.domains is not None:
            text = dispatcher.metrics.render_for(caller.name)
        else:
            states = await dispatcher.states()
            text = dispatcher.metrics.render(states, log.writer.dropped if log else None)
        if takeover:
            text += render_tasks(takeover.history.tasks(caller.reaches))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return api


def _key_of(caller: Caller, request: Request) -> str | None:
    """On a server with no keys, whatever a client sends as its key is no secret."""
    return guards.sent_key(request) if caller.name else None


def _models(state: ReplicaState, caller: Caller) -> list[dict[str, Any]]:
    def takes(domain: str) -> list[str]:
        if not state.has_base:
            return ["image"]
        return ["image", "text"] if domain in state.need_images else ["text"]

    models: list[dict[str, Any]] = [{"id": name} for name in (AUTO, *[BASE] * state.has_base)]
    models += [{"id": name, "takes": takes(name)} for name in state.experts if caller.reaches(name)]
    models += [
        {"id": name, "merged_into": into}
        for name, into in state.merged_into.items()
        if caller.reaches(name) and caller.reaches(into)
    ]
    return [each | {"object": "model", "created": 0, "owned_by": "cfr-ray"} for each in models]
