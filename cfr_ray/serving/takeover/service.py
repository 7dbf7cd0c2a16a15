"""Deciding who answers a request, and telling the log, the figures and the promise of it."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from fastapi.responses import Response

from cfr_ray.config.settings import Settings
from cfr_ray.data.sample import ToolCall
from cfr_ray.errors import TeacherError
from cfr_ray.feedback.log import lines
from cfr_ray.feedback.log.reply_id import read_id
from cfr_ray.serving.answering import Answering, Asking, asked_by
from cfr_ray.serving.api.body import parse
from cfr_ray.serving.api.chat import ChatBody
from cfr_ray.serving.api.classify import ClassifyBody
from cfr_ray.serving.api.completions import CompletionBody
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.api.responses import ResponseBody
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.figures.counts import Outcome
from cfr_ray.serving.figures.history import TaskHistory
from cfr_ray.serving.protocol import ApiError, Update
from cfr_ray.serving.request_log import Exchange, RequestLog
from cfr_ray.serving.takeover import relays
from cfr_ray.serving.takeover.case import Case
from cfr_ray.serving.takeover.comparing import Comparing
from cfr_ray.serving.takeover.domains import ServedDomains
from cfr_ray.serving.takeover.envelope import Envelope
from cfr_ray.serving.takeover.hand_over import hand_over
from cfr_ray.serving.takeover.link import TeacherLink, refusal_of
from cfr_ray.serving.takeover.placing import Placing
from cfr_ray.serving.takeover.tasks import Task, Tasks
from cfr_ray.teacher.endpoint import Endpoint
from cfr_ray.teacher.promise import Action
from cfr_ray.teacher.replies import Reply

NO_TASK = "(no task)"
"""The figures count under this name the requests that belong to no task."""
_TEACHERS_EFFORT = {"reasoning", "reasoning_effort", "thinking", "verbosity"}
"""Fields that an expert cannot follow, and need not: it learns the answers that they led to."""
_RELAYS: dict[type[Asking], type[relays.Relay]] = {
    ChatBody: relays.Relay,
    CompletionBody: relays.CompletionRelay,
    ResponseBody: relays.ResponseRelay,
    ClassifyBody: relays.ClassifyRelay,
}


class Takeover:
    def __init__(
        self,
        endpoint: Endpoint,
        agent: str,
        settings: Settings,
        dispatcher: Dispatcher,
        log: RequestLog | None,
    ) -> None:
        folder = log.writer.folder if log else None
        self._settings, self._dispatcher = settings.teacher, dispatcher
        self._agent = agent
        self._answering = Answering(dispatcher, log)
        self._domains = ServedDomains(dispatcher, endpoint.settings.barred)
        self._link = TeacherLink(endpoint, settings.serve.max_requests)
        self.tasks = Tasks(settings, folder, agent)
        self.history = TaskHistory(folder, agent)
        self._placing = Placing(dispatcher, settings.teacher, self.tasks)
        self.comparing = Comparing(self._placing, self._link, self.tasks, self.history, log)

    @property
    def problems(self) -> list[str]:
        return [*self._link.problems, *self.tasks.problems, *self.history.problems]

    async def answer(self, kind: type[Asking], content: bytes, exchange: Exchange) -> Response:
        """Return our own reply to a request's body, or the teacher's."""
        case = Case(kind, parse(Envelope, content), exchange, await self._domains.read())
        self.tasks.follow(case.domains)
        refusal = _read(case, content)
        if refusal and read_id(str(case.envelope.others.get("previous_response_id")), self._agent):
            raise refusal  # That response was our own, so the teacher does not have it either.
        self._placing.name(case)
        if await self._placing.must_stay(case) or not await self._placing.look(case):
            if refusal:
                raise refusal
            return await self._answer_alone(case)
        await self._decide(case)
        if case.decision and case.decision.action is Action.ANSWER:
            return self._send_own(case, "answer", "here")
        try:
            return await self._hand_over(case)
        except TeacherError as error:
            if error.blames_request:
                raise refusal_of(error) from None
            self._link.failed(error)
            return await self._stand_in(case, error)

    async def close(self) -> None:
        await self.comparing.close()
        await self.tasks.close()
        await self._link.close()
        await asyncio.to_thread(self.history.close)

    async def _answer_alone(self, case: Case) -> Response:
        """Answer as a server with no teacher does."""
        assert case.body and case.question
        exchange = replace(case.exchange, question=case.question)
        response = await self._answering.answer(case.body, exchange)
        if task := self.tasks.get(case.task):
            self.history.answered(task.name, "unsure")
        return response

    async def _decide(self, case: Case) -> None:
        if not (case.task and case.has_expert and case.is_single):
            return
        if isinstance(case.body, ResponseBody) and case.body.store:  # Only the teacher stores one.
            return
        if (task := self.tasks.open(case.task, case.domains)) is None:
            return
        if task.promise.limit is not None:  # Until then, nobody waits for an expert to generate.
            await self._placing.generate(case)
        if case.own and task.is_about(case.own.lineage):
            case.decision = task.promise.decide(case.guess())

    async def _stand_in(self, case: Case, error: TeacherError) -> Response:
        """Give our own answer in place of the teacher's, or raise ApiError if we have none."""
        await self._placing.generate(case)
        if not case.has_expert or any(update.is_route for update in case.updates):
            cause = case.obstacle or "No expert takes this request yet."
            raise ApiError(503, error.code, f"{error} This server has no answer either: {cause}")
        if _is_audit(case):
            return self._send_own(case, "answer", "here", str(error))
        warning = f"{error} So this answer is the agent's own, and teacher.agreement may not hold."
        return self._send_own(case, "stand_in", "unsure", warning)

    def _send_own(
        self, case: Case, decision: lines.Decision, outcome: Outcome, *warnings: str
    ) -> Response:
        assert case.body and case.question and case.task
        added = {"task": case.task, "decision": decision}
        updates = [
            replace(each, cfr=each.cfr | added | {"warnings": [*each.cfr["warnings"], *warnings]})
            for each in case.updates
        ]
        takeover = lines.Takeover(
            task=case.task,
            decision=decision,
            prompt_tokens=sum(update.prompt_tokens for update in updates),
            completion_tokens=sum(update.completion_tokens for update in updates),
            own=case.own_for_log(),
            digest=case.digest,
        )
        self._dispatcher.count(case.question, updates)
        self.history.answered(case.task, outcome)
        return self._answering.finished(case.body, case.logged(takeover), updates)

    async def _hand_over(self, case: Case) -> Response:
        cfr = self._teachers_cfr(case)
        exchange = case.logged(lines.Takeover(task=None, decision=cfr["decision"]))
        identity = self._answering.new_id(case.kind.ID_PREFIX, exchange, Update(0, cfr))
        relay = _RELAYS[case.kind](case.envelope, identity, cfr)
        is_learned = case.task in case.domains.names
        if isinstance(relay, relays.ClassifyRelay) and is_learned and case.updates:
            relay.labels = case.updates[0].labels
        ended = partial(self._teacher_answered, case, identity, cfr)
        stream = bool(case.envelope.stream)
        return await hand_over(self._link, relay, ended, stream=stream)

    def _teachers_cfr(self, case: Case) -> Json:
        """Return the `cfr` object of a teacher's reply, which has all the keys of our own."""
        routed = case.updates[0].cfr if case.updates else {}
        warnings = []
        if not case.updates:
            warnings.append(
                f"This request is not learned, since this server cannot take it: {case.obstacle}"
            )
        elif case.task and not self.tasks.has_room(case.task, case.domains):
            most = self._settings.max_tasks
            warnings.append(f"This task is not learned: the server has {most} (teacher.max_tasks).")
        return {
            "expert": None,
            "scores": routed.get("scores", {}),
            "familiarity": routed.get("familiarity", 0.0),
            "release": routed.get("release", case.domains.release),
            "via": "teacher",
            "confidence": None,
            "alternatives": [],
            "fields": {},
            "warnings": warnings,
            "task": case.task,
            "decision": "audit" if _is_audit(case) else "hand_over",
            "teacher_model": self._settings.model,
        }

    def _teacher_answered(
        self, case: Case, identity: str, cfr: Json, replies: Mapping[int, Reply]
    ) -> None:
        first, task = replies[0], self._learning_task(case)
        agreed = self.comparing.at_once(case, task, first) if task else None
        takeover = lines.Takeover(
            task=task.name if task else None,
            decision=cfr["decision"],
            teacher_model=self._settings.model,
            prompt_tokens=first.prompt_tokens,
            completion_tokens=first.completion_tokens,
            own=case.own_for_log(),
            agreed=agreed,
            digest=case.digest,
        )
        logged = replace(case.logged(takeover), id=identity)
        self._answering.keep(logged, identity, _for_log(case, cfr, replies))
        counted = self.tasks.get(case.task)
        usage = (first.prompt_tokens, first.completion_tokens)
        self.history.answered(
            counted.name if counted else NO_TASK,
            "audit" if _is_audit(case) else "teacher",
            usage if any(usage) else None,
        )
        if task and agreed is None:
            self.comparing.later(case, task, first, logged)

    def _learning_task(self, case: Case) -> Task | None:
        """A task begins only now, so that requests which the teacher refuses take no place."""
        return self.tasks.open(case.task, case.domains) if case.task and case.updates else None


def _read(case: Case, content: bytes) -> ApiError | None:
    """Give the case its body and question, and return any error that a server alone would give."""
    try:
        case.body = parse(case.kind, content)
        case.question = asked_by(case.exchange.caller, case.body.question())
    except ApiError as error:
        if case.kind is ClassifyBody:  # The route is ours, so the teacher knows no more of it.
            raise
        if error.param in _TEACHERS_EFFORT:
            _read(case, case.envelope.model_dump_json(exclude=_TEACHERS_EFFORT).encode())
        else:
            case.obstacle = error.message
        return error
    return None


def _is_audit(case: Case) -> bool:
    return case.decision is not None and case.decision.action is Action.AUDIT


def _for_log(case: Case, cfr: Json, replies: Mapping[int, Reply]) -> list[Update]:
    """Return the teacher's answers as updates, with what the router read of each prompt."""
    routes = {update.index: update for update in case.updates}
    updates = []
    for index, reply in sorted(replies.items()):
        route = routes.get(index, Update(index, cfr))
        routed = {key: route.cfr[key] for key in ("scores", "familiarity")}
        calls = (ToolCall(*map(_storable, (c.name, c.arguments, c.id))) for c in reply.calls)
        updates.append(
            Update(
                index,
                cfr | routed,
                _storable(reply.text),
                finish_reason="content_filter" if reply.refusal else reply.finish_reason,
                calls=tuple(calls),
                refusal=_storable(reply.refusal) or None,
                features=route.features,
            )
        )
    return updates


def _storable(text: str) -> str:
    """JSON can spell half of a character, which no file takes."""
    return text.encode(errors="replace").decode()
