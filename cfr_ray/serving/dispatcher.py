"""How the ingress calls the replicas: a bounded queue, a retry, and cancellation."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from cfr_ray.serving.metrics import Metrics
from cfr_ray.serving.protocol import ApiError, Question, ReplicaState, Update

_ATTEMPTS = 3
_STATE_SECONDS = 5


class Dispatcher:
    def __init__(self, replicas: Any, max_requests: int) -> None:
        self._replicas, self._max_requests = replicas, max_requests
        self._answer = replicas.options(method_name="answer", stream=True)
        self._open = 0
        self.metrics = Metrics()

    def check_room(self) -> None:
        if self._open >= self._max_requests:
            raise ApiError(429, "queue_full", "The server is busy. Try again shortly.")

    async def updates(self, question: Question) -> AsyncGenerator[Update, None]:
        """Closing this stops the replica's work on the question."""
        self.check_room()
        self._open += 1
        try:
            begun = False
            for _ in range(_ATTEMPTS):
                response = self._answer.remote(question)
                try:
                    async for update in response:
                        if isinstance(update, ApiError):
                            raise update
                        if update.finish_reason and not question.route_only:
                            self.metrics.answered(update)
                        begun = True
                        yield update
                    return
                except (RayActorError, RayServeException):
                    if begun:  # Another replica could not take up half an answer.
                        break
                except (asyncio.CancelledError, GeneratorExit):
                    response.cancel()
                    raise
            raise ApiError(503, "replica_lost", "The replica stopped. Try again.")
        finally:
            self._open -= 1

    async def whole(self, question: Question) -> Update:
        """For a question that is not streamed, which gets one update."""
        return [update async for update in self.updates(question)][-1]

    async def states(self) -> list[ReplicaState]:
        try:
            async with asyncio.timeout(_STATE_SECONDS):
                call = self._replicas.broadcast("state")
                states = await call.results_async(return_exceptions=True)
        except (TimeoutError, RayServeException):
            return []
        return [state for state in states if isinstance(state, ReplicaState)]
