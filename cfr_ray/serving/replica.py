"""A replica: one backbone, the router and the experts, with the engine on its own thread."""

import asyncio
import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import Future

from cfr_ray.errors import InputError, NotFoundError
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.request import Request
from cfr_ray.methods.base import load_method
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.releases import open_reader
from cfr_ray.runtime.process import collect_garbage_rarely
from cfr_ray.runtime.resources import Workers
from cfr_ray.serving.follower import Follower
from cfr_ray.serving.protocol import ApiError, Question, ReplicaState, Update
from cfr_ray.serving.ray_defaults import listen_on_the_nodes_address_only

logger = logging.getLogger("ray.serve")


class Replica:
    def __init__(
        self, home: Home, agent: str, reference: str, first: Release, workers: Workers
    ) -> None:
        collect_garbage_rarely()
        listen_on_the_nodes_address_only()
        # MLflow would retry for four minutes before an outage showed.
        os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="1", MLFLOW_HTTP_REQUEST_TIMEOUT="20")
        self._settings = first.manifest.settings
        self._follower = Follower(open_reader(home, agent), reference, first)
        self._method = load_method(self._settings)
        self._listeners: dict[Request, _Listener] = {}
        self._batch_sizes: Counter[int] = Counter()
        self._work = threading.Event()
        loaded: Future[Engine] = Future()
        self._threads = [
            threading.Thread(target=self._run, args=(workers, loaded), daemon=True),
            threading.Thread(target=self._follow, daemon=True),
        ]
        for thread in self._threads:
            thread.start()
        self._engine = loaded.result()

    async def answer(self, question: Question) -> AsyncIterator[Update | ApiError]:
        """Yield the text as it grows, or all at once if it is not streamed."""
        began = time.perf_counter()
        request = Request(
            question.sample,
            self._follower.expert_set,
            question.expert,
            question.sampling,
            question.route_only,
        )
        listener = self._listeners[request] = _Listener(question.stream)
        try:
            await asyncio.to_thread(self._inspect, question)
            self._engine.submit(request)
            self._work.set()
            sent, done = 0, False
            while not done:
                await listener.moved.wait()
                listener.moved.clear()
                done = request.done  # Read before the text, which is final once this is true.
                if request.error:
                    raise request.error
                update = _update(request, sent, done, listener.first_token - began)
                sent += len(update.text)
                yield update
        except Exception as error:
            yield _api_error(error)
        finally:
            request.cancelled = True
            del self._listeners[request]

    async def state(self) -> ReplicaState:
        expert_set, running = self._follower.expert_set, len(self._engine.running)
        return ReplicaState(
            f"{socket.gethostname()}:{os.getpid()}",
            expert_set.release,
            list(expert_set.experts),
            not self._settings.spec.classifies,
            self._follower.problem,
            running,
            max(0, len(self._listeners) - running),
            dict(self._batch_sizes),
        )

    async def check_health(self) -> None:
        if not all(thread.is_alive() for thread in self._threads):
            raise RuntimeError("A thread of this replica has stopped.")

    def _inspect(self, question: Question) -> None:
        """Refuse a bad request now, so that it neither queues nor holds up a batch."""
        if question.classify and not self._settings.spec.classifies:
            raise InputError("This agent generates text. Use /v1/chat/completions")
        if (question.sampling.max_tokens or 0) > (limit := self._settings.backbone.max_tokens):
            raise InputError(f"max_tokens is over this agent's limit of {limit:,}")
        self._method.inspect(question.sample, answers=False)
        for picture in question.sample.images:
            picture.load()

    def _run(self, workers: Workers, loaded: Future[Engine]) -> None:
        """This thread also loads the model. If two threads used torch, OpenMP would start more
        threads than there are cores, and then put them to sleep between operations."""
        from cfr_ray.models.embedders import Embedders

        try:
            device = workers.take_device()
            runner, embedders = (
                self._method.runner(device),
                Embedders(self._settings.router, device),
            )
            embedders.load()
            engine = Engine(lambda: runner, self._settings.generate, embedders)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(engine)
        while True:
            self._work.clear()
            if not engine.busy:
                self._work.wait()
            moved = engine.step()
            if engine.running:
                self._batch_sizes[len(engine.running)] += 1
            for request in moved:
                if listener := self._listeners.get(request):
                    listener.tell(request.done)

    def _follow(self) -> None:
        while True:
            time.sleep(self._settings.serve.poll_seconds)
            self._follower.poll()


class _Listener:
    """Wakes a request's coroutine from the engine's thread."""

    def __init__(self, stream: bool) -> None:
        self._stream, self._loop = stream, asyncio.get_running_loop()
        self.moved = asyncio.Event()
        self.first_token = 0.0

    def tell(self, done: bool) -> None:
        self.first_token = self.first_token or time.perf_counter()
        if done or self._stream:
            self._loop.call_soon_threadsafe(self.moved.set)


def _update(request: Request, sent: int, done: bool, first_token_seconds: float) -> Update:
    cfr = request.answer().model_dump(exclude={"answer"})
    if (generation := request.generation) is None:
        return Update(cfr, finish_reason="stop")
    return Update(
        cfr,
        generation.text[sent:],
        generation.finish_reason if done else None,
        generation.row.length,
        generation.tokens,
        generation.outputs.get("probabilities"),
        first_token_seconds,
        request.routing_seconds,
    )


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, NotFoundError):
        return ApiError(404, "model_not_found", str(error), "model")
    if isinstance(error, InputError):
        return ApiError(400, error.code, f"{str(error).rstrip('.')}.")
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, "internal_error", "The request failed. The server's log has the cause.")
