"""Many requests to the teacher, several at a time, from code that has no event loop."""

from collections.abc import Callable, Iterable
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, wait
from typing import Any, Generic, TypeVar

from anyio.from_thread import start_blocking_portal

from cfr_ray.errors import BudgetSpentError, TeacherError
from cfr_ray.teacher.endpoint import Endpoint

Json = dict[str, Any]
Key = TypeVar("Key")
_FAILURES_IN_A_ROW = 10
_GRACE_SECONDS = 5
"""How long an interrupted command waits for the replies that it has paid for."""


def ask_each(
    endpoint: Endpoint,
    requests: Iterable[tuple[Key, Json]],
    take: Callable[[Key, Json], None],
) -> dict[Key, TeacherError]:
    """Call `take` with each reply as it comes, and return the errors of the other requests.

    `take` may raise TeacherError too. Once an error shows that more requests would be in vain,
    no more are sent. That error is then the first.
    """
    from cfr_ray.teacher.client import TeacherClient

    replies = _Replies(take)
    with start_blocking_portal() as portal:
        client = TeacherClient(endpoint)
        try:
            for key, body in requests:
                replies.pending[portal.start_task_soon(client.complete, body)] = key
                if len(replies.pending) >= endpoint.settings.concurrency:
                    replies.collect(FIRST_COMPLETED)
                if replies.is_hopeless:
                    break
            while replies.pending:
                replies.collect(FIRST_COMPLETED)
        finally:
            replies.collect(ALL_COMPLETED, _GRACE_SECONDS)
            portal.call(client.close)
    return replies.errors


class _Replies(Generic[Key]):
    def __init__(self, take: Callable[[Key, Json], None]) -> None:
        self.pending: dict[Future[Json], Key] = {}
        self.errors: dict[Key, TeacherError] = {}
        self.is_hopeless = False
        self._take = take
        self._failures_in_a_row = 0

    def collect(self, until: str, seconds: float | None = None) -> None:
        for future in wait(self.pending, seconds, until).done:
            key = self.pending.pop(future)
            try:
                reply = future.result()
            except TeacherError as error:
                self._note_failure(key, error)
                continue
            self._failures_in_a_row = 0
            try:
                self._take(key, reply)
            except TeacherError as error:
                self.errors[key] = error

    def _note_failure(self, key: Key, error: TeacherError) -> None:
        self.errors[key] = error
        if error.blames_request or self.is_hopeless:
            return
        self._failures_in_a_row += 1
        will_last = isinstance(error, BudgetSpentError) or error.status in (401, 402, 404)
        if will_last or self._failures_in_a_row >= _FAILURES_IN_A_ROW:
            self.is_hopeless = True
            self.errors = {key: error} | self.errors
