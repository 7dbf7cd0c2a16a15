"""The server's connection to its teacher: a bound on open calls, and whether the teacher works."""

import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from cfr_ray.errors import BudgetSpentError, TeacherError
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.protocol import ApiError
from cfr_ray.teacher.client import CHAT, TeacherClient
from cfr_ray.teacher.endpoint import Endpoint

logger = logging.getLogger("ray.serve")
_SPENT = "The teacher's budget for today is spent (teacher.daily_requests)."
_FAILING = "The teacher is failing. The server's output has the cause."


class TeacherLink:
    def __init__(self, endpoint: Endpoint, most_open: int) -> None:
        self._client = TeacherClient(endpoint)
        self._most_open, self._open = most_open, 0
        self._failure: str | None = None

    @property
    def problems(self) -> list[str]:
        """They are public, so they hold none of the teacher's own words."""
        return [*[_SPENT] * self._client.budget.is_spent, *[_FAILING] * bool(self._failure)]

    async def complete(self, body: Json, path: str = CHAT) -> Json:
        with self._calling():
            reply = await self._client.complete(body, path)
        self._failure = None
        return reply

    async def stream(self, body: Json, path: str) -> AsyncGenerator[Json, None]:
        with self._calling():
            async with aclosing(self._client.stream(body, path)) as events:
                async for event in events:
                    self._failure = None
                    yield event

    def failed(self, error: TeacherError) -> None:
        """Note a failure, which stands until the teacher answers again."""
        if isinstance(error, BudgetSpentError) or error.blames_request:
            return
        if self._failure is None:
            logger.warning("%s", error)
        self._failure = str(error)

    async def close(self) -> None:
        await self._client.close()

    @contextmanager
    def _calling(self) -> Iterator[None]:
        if self._open >= self._most_open:
            if self._failure:  # The open calls are waiting for a teacher that is down.
                raise TeacherError(self._failure)
            message = "Too many requests are waiting for the teacher. Try again shortly."
            raise ApiError(429, "queue_full", message)
        self._open += 1
        try:
            yield
        except TeacherError as error:
            self.failed(error)
            raise
        finally:
            self._open -= 1


def refusal_of(error: TeacherError) -> ApiError:
    """Return the teacher's refusal of a request, as the teacher gave it."""
    said = error.body or {}
    code, param = said.get("code"), said.get("param")
    return ApiError(
        error.status or 400,
        code if isinstance(code, str) else "teacher_refused",
        str(said.get("message") or error),
        param if isinstance(param, str) else None,
    )
