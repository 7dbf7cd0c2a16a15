"""How the ingress calls the replicas: a bounded queue, a retry, and cancellation."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from cfr_ray.inference.expert_set import AUTO
from cfr_ray.serving.metrics import Metrics
from cfr_ray.serving.protocol import ApiError, Question, ReplicaState, Update

_ATTEMPTS = 3
_STATE_SECONDS, _RECENT_STATE_SECONDS = 10, 0.2
_LOST = (RayActorError, RayServeException)


class Dispatcher:
    def __init__(self, replicas: Any, max_requests: int) -> None:
        self._replicas, self._max_requests = replicas, max_requests
        self._whole = replicas.options(method_name="whole")
        self._stream = replicas.options(method_name="stream", stream=True)
        self._open = 0
        self._asking: asyncio.Task[list[ReplicaState]] | None = None
        self._last_states: list[ReplicaState] | None = None
        self.metrics = Metrics()

    def check_room(self) -> None:
        if self._open >= self._max_requests:
            raise ApiError(429, "queue_full", "The server is busy. Try again shortly.")

    async def whole(self, question: Question) -> list[Update]:
        """One update for each answer. Cancelling this stops the replica's work on them."""
        with self._counted():
            for _ in range(_ATTEMPTS):
                response = self._whole.remote(question)
                try:
                    return self._received(question, await response)
                except _LOST:
                    continue
                except asyncio.CancelledError:
                    response.cancel()
                    raise
            raise _replica_lost()

    async def stream(self, question: Question) -> AsyncGenerator[list[Update], None]:
        """Closing this stops the replica's work on the question."""
        with self._counted():
            begun = False
            for _ in range(_ATTEMPTS):
                response = self._stream.remote(question)
                try:
                    async for updates in response:
                        begun = True
                        yield self._received(question, updates)
                    return
                except _LOST:
                    if begun:  # Another replica could not take up half an answer.
                        break
                except (asyncio.CancelledError, GeneratorExit):
                    response.cancel()
                    raise
            raise _replica_lost()

    async def states(self) -> list[ReplicaState]:
        try:
            async with asyncio.timeout(_STATE_SECONDS):
                call = self._replicas.broadcast("state")
                states = await call.results_async(return_exceptions=True)
        except (TimeoutError, RayServeException):
            states = []
        self._last_states = [state for state in states if isinstance(state, ReplicaState)]
        return self._last_states

    async def recent_states(self) -> list[ReplicaState]:
        """The last ones known, if the replicas are too busy to answer at once."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self.states())
        patience = None if self._last_states is None else _RECENT_STATE_SECONDS
        await asyncio.wait([self._asking], timeout=patience)
        return self._last_states or []

    def count(self, question: Question, updates: list[Update]) -> None:
        """Add the finished answers among these to the metrics."""
        for update in updates:
            if update.finish_reason:
                self.metrics.answered(
                    update, is_routed=question.expert == AUTO, key=question.key_name
                )

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self.check_room()
        self._asking = self._asking or asyncio.create_task(self.states())  # Ahead of any burst.
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1

    def _received(self, question: Question, updates: list[Update] | ApiError) -> list[Update]:
        if isinstance(updates, ApiError):
            raise updates
        if not (question.route_only or question.is_trial):
            self.count(question, updates)
        return updates


def _replica_lost() -> ApiError:
    return ApiError(503, "replica_lost", "The replica stopped. Try again.")
