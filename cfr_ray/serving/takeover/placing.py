"""Finding a request's task, whether it may leave the machine, and what its expert says."""

from dataclasses import replace

from cfr_ray.config.settings import TeacherSettings
from cfr_ray.inference.expert_set import AUTO, BASE
from cfr_ray.serving.dispatcher import Dispatcher
from cfr_ray.serving.protocol import ApiError, Question, Update
from cfr_ray.serving.takeover.case import Case
from cfr_ray.serving.takeover.domains import SHARED_TASK, task_of_model, task_of_prompt
from cfr_ray.serving.takeover.tasks import Tasks
from cfr_ray.teacher.endpoint import barred


class Placing:
    def __init__(self, dispatcher: Dispatcher, settings: TeacherSettings, tasks: Tasks) -> None:
        self._dispatcher, self._settings, self._tasks = dispatcher, settings, tasks

    def name(self, case: Case) -> None:
        """Set the task that the request itself names. With none, the router will choose."""
        self._assign(case, self._named(case))

    async def must_stay(self, case: Case) -> bool:
        """Return whether the teacher must not see the request. In doubt, it must not."""
        model, caller = case.envelope.model, case.exchange.caller
        if case.envelope.opts_out or caller.no_teacher:
            return True
        if model != AUTO and case.task is None:  # It names what the caller's key does not reach.
            return True
        if not case.domains.barred:
            return False
        if not case.domains.release:
            return True
        names = filter(None, [self._named(case)])  # Also a task that the key does not reach.
        nearest = await self._nearest(case) if model == AUTO else [model]
        return any(self._is_barred(case, name) for name in (*names, *nearest))

    async def look(self, case: Case) -> bool:
        """Route the request, and let a head answer it. Return False if it must stay after all."""
        if case.question is None:
            return True
        try:
            if case.task is None:
                case.updates = await self._without_generating(case.question)
                chosen = case.updates[0].cfr["expert"]
                if chosen and case.exchange.caller.reaches(chosen):
                    case.task = chosen
                    return not self._is_barred(case, chosen)
                self._assign(case, SHARED_TASK)
                if self._is_barred(case, SHARED_TASK):
                    return False
            if case.task in case.domains.names:
                case.updates = await self._without_generating(case.question)
            elif not case.updates:  # The log keeps what the router read.
                case.updates = await self._routes(case.question)
        except ApiError as error:
            case.updates, case.obstacle = [], error.message
        return True

    async def generate(self, case: Case) -> None:
        """Let the task's expert answer, if it has not yet. If it fails, the route is kept."""
        if case.question and case.has_expert and any(each.is_route for each in case.updates):
            try:
                case.updates = await self._dispatcher.whole(replace(case.question, is_trial=True))
            except ApiError as error:
                case.obstacle = error.message

    def _named(self, case: Case) -> str | None:
        model, domains = case.envelope.model, case.domains
        if model == BASE:
            return None
        if model != AUTO:
            return task_of_model(model, [*domains.names, *domains.merged_into, *self._tasks])
        task = task_of_prompt(case.question.samples[0]) if case.question else None
        return task or (None if domains.has_routed else SHARED_TASK)

    def _assign(self, case: Case, task: str | None) -> None:
        reaches = case.exchange.caller.reaches
        if task is None or not (reaches(task) and reaches(case.domains.current(task))):
            return
        case.task = case.domains.current(task)
        if case.question and case.task in case.domains.names:
            case.question = replace(case.question, expert=case.task)

    def _is_barred(self, case: Case, name: str | None) -> bool:
        settings = self._settings.model_copy(update={"barred": tuple(case.domains.barred)})
        return barred(settings, name, case.domains.merged_into)

    async def _nearest(self, case: Case) -> list[str | None]:
        """Return the domains nearest to a request, whatever its key. None is one not known."""
        if case.question is None:
            return [None]
        if not case.domains.has_routed:
            return []
        try:
            routes = await self._routes(replace(case.question, domains=None))
        except ApiError:
            return [None]
        names = [route.candidate for route in routes]
        for scores in (route.cfr["scores"] for route in routes):
            names.append(max(scores, key=scores.get, default=None))
        return [name for name in names if name]

    async def _without_generating(self, question: Question) -> list[Update]:
        return await self._dispatcher.whole(replace(question, is_trial=True, may_generate=False))

    async def _routes(self, question: Question) -> list[Update]:
        routing = replace(question, expert=AUTO, route_only=True, classify=False)
        return await self._dispatcher.whole(routing)
