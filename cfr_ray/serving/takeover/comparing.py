"""Comparing our answer with the teacher's, and telling the task's promise the verdict."""

import asyncio
import logging
import random

from cfr_ray.data.call_text import spelled
from cfr_ray.data.sample import Turn
from cfr_ray.errors import DataError, TeacherError
from cfr_ray.serving.figures.history import TaskHistory
from cfr_ray.serving.protocol import ApiError
from cfr_ray.serving.request_log import Exchange, RequestLog
from cfr_ray.serving.takeover.case import Case
from cfr_ray.serving.takeover.link import TeacherLink
from cfr_ray.serving.takeover.placing import Placing
from cfr_ray.serving.takeover.tasks import Task, Tasks
from cfr_ray.teacher.agreement import agrees
from cfr_ray.teacher.judge import judge_request, verdict_in
from cfr_ray.teacher.promise import Action
from cfr_ray.teacher.replies import Reply

logger = logging.getLogger("ray.serve")
_MOST_WAITING = 16
"""Comparisons in the background. Beyond these, only audits are compared."""
_FIRST_VERDICTS, _LATER_SHARE = 500, 0.2
"""The judge costs a request, so after its first verdicts on a task only a share is compared."""
_CLOSING_SECONDS = 3


class Comparing:
    def __init__(
        self,
        placing: Placing,
        link: TeacherLink,
        tasks: Tasks,
        history: TaskHistory,
        log: RequestLog | None,
    ) -> None:
        self._placing, self._link, self._tasks = placing, link, tasks
        self._history, self._log = history, log
        self.waiting: set[asyncio.Task[None]] = set()

    def at_once(self, case: Case, task: Task, reply: Reply) -> bool | None:
        """Report and return the verdict on a label that we have already. Otherwise None."""
        if not (case.own and case.own.is_label and _can_compare(case, reply)):
            return None
        agreed = bool(_agrees(case, reply))
        self._report(case, task, reply, agreed)
        return agreed

    def later(self, case: Case, task: Task, reply: Reply, logged: Exchange) -> None:
        """Generate our answer and compare it, while the caller goes on.

        Whether a request is compared is settled before its verdict is known. Otherwise the
        answers that need no judge, which agree more often, would count for too much.
        """
        if not _can_compare(case, reply):
            return
        if not (case.decision and case.decision.action is Action.AUDIT):
            share = 1.0 if task.judged < _FIRST_VERDICTS else _LATER_SHARE
            if len(self.waiting) >= _MOST_WAITING or random.random() >= share:
                return
        self.waiting.add(work := asyncio.create_task(self._compare(case, task, reply, logged)))
        work.add_done_callback(self.waiting.discard)

    async def close(self) -> None:
        if self.waiting:
            for late in (await asyncio.wait(self.waiting, timeout=_CLOSING_SECONDS))[1]:
                late.cancel()

    async def _compare(self, case: Case, task: Task, reply: Reply, logged: Exchange) -> None:
        await self._placing.generate(case)
        if (own := case.own_for_log()) is None:
            return
        agreed = _agrees(case, reply)
        if agreed is None and own.confidence is not None:
            task.judged += 1
            agreed = await self._judge(case, own.answer, reply)
        # With no verdict, the promise assumes the worse.
        self._report(case, task, reply, bool(agreed))
        if self._log:
            self._log.keep_comparison(logged, own, agreed)

    async def _judge(self, case: Case, ours: str, reply: Reply) -> bool | None:
        assert case.question is not None
        request = judge_request(ours, reply.answer, case.question.samples[0].question)
        try:
            return verdict_in(await self._link.complete(request))
        except (TeacherError, ApiError) as error:
            logger.info("An answer of %s was not judged: %s", case.task, error)
            return None

    def _report(self, case: Case, task: Task, reply: Reply, agreed: bool) -> None:
        guess = case.guess()
        label = None if guess.label is None or reply.fault else reply.answer
        if case.decision and case.decision.action is Action.AUDIT:
            self._history.audited(task.name, agreed, case.decision.chance)
        if not (case.own and task.is_about(case.own.lineage)):
            return
        if case.decision is None:
            task.promise.observe(guess, agreed, label)
        else:
            task.promise.report(case.decision, agreed, label)
        self._tasks.changed(task)


def _can_compare(case: Case, reply: Reply) -> bool:
    """A refusal or a cut answer can be compared, and disagrees. A broken stream cannot."""
    return case.has_expert and case.is_single and reply.finish_reason not in (None, "error")


def _agrees(case: Case, reply: Reply) -> bool | None:
    own = case.own
    assert own is not None
    if reply.fault:
        return False
    try:
        ours = spelled(Turn.of("assistant", [own.text], own.calls))
    except DataError:
        return False
    return agrees(ours, reply.answer, is_label=own.is_label)
