"""A replica: the router, the heads, and the engine or the vLLM server that generates."""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

from threadpoolctl import threadpool_limits

from cfr_ray.data.sample import Sample
from cfr_ray.errors import InputError, NotFoundError
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.expert_set import AUTO, BASE, ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.methods.base import load_method
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.releases import open_reader
from cfr_ray.runtime.resources import Workers
from cfr_ray.serving import canary
from cfr_ray.serving.access.domain_views import DomainViews
from cfr_ray.serving.choice import Choice
from cfr_ray.serving.engine_thread import EngineThread
from cfr_ray.serving.follower import Follower
from cfr_ray.serving.intake import Intake
from cfr_ray.serving.protocol import ApiError, Question, ReplicaState, Update, no_release

logger = logging.getLogger("ray.serve")
_PAUSE_PER_REQUEST, _LONGEST_PAUSE = 0.03, 0.5
"""Seconds between a stream's updates. Each costs milliseconds, so under load tokens go together."""


class Replica:
    def __init__(
        self, home: Home, agent: str, reference: str, first: Release, workers: Workers
    ) -> None:
        self._settings = first.manifest.settings
        self._upstream = None
        if self._settings.serve.upstream:
            from cfr_ray.serving.upstream.forwarder import Forwarder

            self._upstream = Forwarder(home, agent, self._settings)
        self._method = cache(lambda: load_method(self._settings))
        self._engine = EngineThread(lambda: self._load(workers))
        routing = self._engine.engine.routing
        self._intake = Intake(self._method, routing, workers.threads(), self._settings.backbone)
        self._views = DomainViews(home, agent)
        self._barred: tuple[str, ...] = ()
        self._follower = Follower(open_reader(home, agent), reference, first, self._adopt)
        self._poll_upstream()
        self._deadlines: set[asyncio.Timeout] = set()
        """One for each open request. They are set when the server stops."""
        self._stopped = threading.Event()
        self._following = threading.Thread(target=self._follow, daemon=True)
        self._following.start()

    async def whole(self, question: Question) -> list[Update] | ApiError:
        """One update for each answer, in order."""
        choices: list[Choice] = []
        failure = await self._answer(question, choices, lambda: None)
        return failure or _updates(choices)

    async def stream(self, question: Question) -> AsyncIterator[list[Update] | ApiError]:
        choices, moved, loop = list[Choice](), asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            if not moved.is_set():
                loop.call_soon_threadsafe(moved.set)

        work = asyncio.create_task(self._answer(question, choices, wake))
        work.add_done_callback(lambda _: moved.set())
        try:
            while not work.done():
                await moved.wait()
                if not work.done() and (updates := _updates(choices)):
                    yield updates
                    pause = min(_LONGEST_PAUSE, _PAUSE_PER_REQUEST * len(self._deadlines))
                    await asyncio.wait([work], timeout=pause)
                else:
                    moved.clear()
            if last := work.result() or _updates(choices):
                yield last
        finally:
            work.cancel()

    async def state(self) -> ReplicaState:
        challenger, expert_set = self._follower.canary, self._follower.expert_set
        running = len(self._deadlines if self._upstream else self._engine.engine.running)
        upstream = self._upstream.adapters.problem if self._upstream else None
        problems = (upstream, self._engine.engine.problem, *self._follower.problems)
        return ReplicaState(
            f"{socket.gethostname()}:{os.getpid()}",
            expert_set.release if expert_set else None,
            list(expert_set.experts) if expert_set else [],
            dict(expert_set.merged_into) if expert_set else {},
            not self._settings.spec.classifies,
            [problem for problem in problems if problem],
            running,
            max(0, len(self._deadlines) - running),
            dict(self._engine.batch_sizes),
            challenger.release if challenger else None,
            _names(challenger) if challenger else {},
            tuple(expert_set.need_images) if expert_set else (),
            tuple(expert_set.router.by_name) if expert_set else (),
            self._barred,
            dict(expert_set.lineages) if expert_set else {},
        )

    async def check_health(self) -> None:
        threads = [self._following, self._engine.thread, *self._intake.threads]
        if not (self._stopped.is_set() or all(thread.is_alive() for thread in threads)):
            raise RuntimeError("A thread of this replica has stopped.")

    async def stop(self, grace_seconds: float = 0) -> None:
        """Refuse new requests, and end with an error those that take longer than this."""
        self._stopped.set()
        for deadline in self._deadlines:
            if deadline.when() is None:
                deadline.reschedule(asyncio.get_running_loop().time() + grace_seconds)
        while self._deadlines:
            await asyncio.sleep(0.05)
        if self._upstream:
            await self._upstream.close()

    async def _answer(
        self, question: Question, choices: list[Choice], moved: Callable[[], None]
    ) -> ApiError | None:
        """Fill `choices`. `moved` is called from any thread whenever one has grown."""
        stopping = ApiError(503, "server_stopping", "The server is stopping.")
        if self._stopped.is_set():
            return stopping
        if (expert_set := self._release_for(question)) is None:
            return no_release(self._follower.problems)
        deadline = asyncio.timeout(None)
        self._deadlines.add(deadline)
        try:
            with self._upstream.using(expert_set.release) if self._upstream else nullcontext():
                async with deadline:
                    reached = await self._views.view(expert_set, question.domains)
                    await self._fill(question, reached, choices, moved)
            return None
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            return stopping if deadline.expired() else _api_error(cause)
        finally:
            self._deadlines.remove(deadline)

    def _release_for(self, question: Question) -> ExpertSet | None:
        challenger = self._follower.canary
        if challenger and question.domains is not None and question.expert not in (AUTO, BASE):
            # A name beyond the key's reach goes where an unknown name does.
            named = {question.expert, challenger.merged_into.get(question.expert, question.expert)}
            challenger = challenger if named <= question.domains else None
        if challenger and canary.takes(challenger, question, self._settings.serve.canary):
            return challenger
        return self._follower.expert_set

    async def _fill(
        self,
        question: Question,
        expert_set: ExpertSet,
        choices: list[Choice],
        moved: Callable[[], None],
    ) -> None:
        began, logs = time.perf_counter(), self._settings.serve.log is not None
        expert_set.require(question.expert)
        for sample in question.samples:
            routed = await self._route(sample, question, expert_set)
            for number in range(question.n):
                request = await self._request(routed, question, number)
                choices.append(
                    Choice(len(choices), request, number == 0, began, logs, question.classify)
                )
        # One request's answers take half of a batch at most.
        room = asyncio.Semaphore(max(1, self._settings.generate.batch_size // 2))
        async with asyncio.TaskGroup() as group:
            for choice in choices:
                group.create_task(self._generate(choice, room, moved))

    async def _route(self, sample: Sample, question: Question, expert_set: ExpertSet) -> Request:
        request = Request(
            sample,
            expert_set,
            question.expert,
            route_only=True,
            force=question.force,
            min_confidence=question.min_confidence,
        )
        request.warnings += question.warnings
        await self._intake.take(request)
        if request.route is None:
            await asyncio.wrap_future(self._engine.load_backbone())
            await self._engine.finish(request)
        if question.classify and not expert_set.classifies:
            _only_labels(request)
        return request

    async def _request(self, routed: Request, question: Question, number: int) -> Request:
        """For one answer. A head gives it here."""
        if question.route_only:
            return routed
        sampling, route = question.sampling, routed.route
        assert route is not None
        if sampling.seed is not None:
            sampling = replace(sampling, seed=sampling.seed + number)
        request = replace(routed, sampling=sampling, route_only=False, warnings=[*routed.warnings])
        if sampling.constraint:
            await self._intake.aside(request.take, route)
        else:
            request.take(route)
        return request if request.done or question.may_generate else routed

    async def _generate(
        self, choice: Choice, room: asyncio.Semaphore, moved: Callable[[], None]
    ) -> None:
        def tell() -> None:
            choice.moved()
            moved()

        if choice.request.done:
            tell()
            return
        generator = self._upstream or self._engine
        await self._intake.check_for_backbone(choice.request)
        if not self._upstream:
            await asyncio.wrap_future(self._engine.load_backbone())
        async with room:
            await self._intake.aside(generator.prepare, choice.request)
            await generator.finish(choice.request, tell)

    def _load(self, workers: Workers) -> Engine:
        from cfr_ray.models.embedders import Embedders

        device = workers.take_device()
        threadpool_limits(1, "blas")  # NumPy's threads would spin beside torch's.
        embedders = Embedders(self._settings.router, device)
        embedders.load()
        return Engine(lambda: self._method().runner(device), self._settings.generate, embedders)

    def _adopt(self, release: Release, expert_set: ExpertSet) -> ExpertSet:
        """A release of heads alone is served with no backbone. Any other waits for it."""
        self._views.adopt(release, expert_set)
        self._barred = tuple({*self._barred, *release.manifest.defaults.teacher.barred})
        self._intake.checks_all |= release.manifest.uses_backbone
        if self._upstream:
            return self._upstream.adopt(release, expert_set)
        if release.manifest.uses_backbone:
            self._engine.load_backbone().result()
        return expert_set

    def _follow(self) -> None:
        self._views.poll(self._served)
        while not self._stopped.wait(self._settings.serve.poll_seconds):
            self._poll_upstream()
            self._follower.poll()
            self._views.poll(self._served)

    @property
    def _served(self) -> list[ExpertSet]:
        return [each for each in (self._follower.expert_set, self._follower.canary) if each]

    def _poll_upstream(self) -> None:
        if self._upstream:
            self._upstream.poll([each.release for each in self._served])


def _names(experts: ExpertSet) -> dict[str, str]:
    """Return, for each name that a request may give, the domain that answers to it."""
    return {name: name for name in experts.experts} | dict(experts.merged_into)


def _only_labels(request: Request) -> None:
    """For `/v1/classify`: refuse an expert that writes freely, and leave the backbone out."""
    route = request.route
    assert route is not None
    if request.expert == BASE or (
        route.expert and not request.expert_set.gives_labels(route.expert)
    ):
        raise InputError(f"{route.expert or BASE} generates text. Use /v1/chat/completions")
    request.route = replace(route, refused=route.expert is None)


def _updates(choices: list[Choice]) -> list[Update]:
    return [update for choice in choices if (update := choice.update())]


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, NotFoundError):
        return ApiError(404, "model_not_found", str(error), "model")
    if isinstance(error, InputError):
        return ApiError(400, error.code, f"{str(error).rstrip('.')}.")
    logger.error("A request failed.", exc_info=error)
    return ApiError(500, "internal_error", "The request failed. The server's log has the cause.")
