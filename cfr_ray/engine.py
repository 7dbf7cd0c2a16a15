"""The one way to answer: encode, route and generate, with requests joining between steps."""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from cfr_ray.data.sample import Sample
from cfr_ray.errors import NotFoundError
from cfr_ray.method import Encoded, Generation, Mix, Runner, Sampling, Weights
from cfr_ray.routing.moments import stack
from cfr_ray.routing.router import Route, Router
from cfr_ray.settings import GenerateSettings

AUTO, BASE = "auto", "base"


@dataclass(frozen=True)
class Knowledge:
    """What one release knows. A request keeps its own, so it never mixes two releases."""

    release: int
    router: Router
    experts: Mapping[str, Weights]
    shared: Weights | None = None
    max_tokens: int | None = None

    def require(self, expert: str) -> None:
        if expert not in (AUTO, BASE, *self.experts):
            known = ", ".join((AUTO, BASE, *self.experts))
            raise NotFoundError(f"No expert is named {expert!r:.120}. Choose from: {known}.")

    def mix(self, route: Route) -> Mix:
        return tuple((self.experts[name], share) for name, share in route.shares.items())


@dataclass(eq=False)
class Request:
    row: Sample | Encoded
    knowledge: Knowledge
    expert: str = AUTO
    sampling: Sampling = Sampling()
    route_only: bool = False
    route: Route | None = None
    """Filled in by the engine, unless the caller has routed the row already."""
    routing_seconds: float = 0.0
    generation: Generation | None = None
    error: Exception | None = None
    cancelled: bool = False
    """May be set from another thread."""

    @property
    def done(self) -> bool:
        if self.error or self.cancelled or (self.route_only and self.route):
            return True
        return self.generation is not None and self.generation.finish_reason is not None


class Engine:
    """`submit` may be called from any thread, and `step` from one."""

    def __init__(self, runner: Runner, settings: GenerateSettings) -> None:
        self.runner, self._settings = runner, settings
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._routed: deque[Request] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self._routed or self.running)

    def submit(self, request: Request) -> None:
        request.knowledge.require(request.expert)
        self.waiting.append(request)

    def run(self, requests: Sequence[Request]) -> None:
        """Finish these requests, and raise the first one's error if any failed."""
        for request in requests:
            self.submit(request)
        while self.busy:
            self.step()
        for request in requests:
            if request.error:
                raise request.error

    def step(self) -> list[Request]:
        """Start the requests that fit, or else extend every answer. Return those that moved."""
        moved = self._admit()
        if not any(request.generation for request in moved):
            moved += self._advance()
        return moved

    def _admit(self) -> list[Request]:
        self.running = [request for request in self.running if not request.done]
        arrivals: list[Request] = []
        room = self._settings.batch_size - len(self.running) - len(self._routed)
        while self.waiting and len(arrivals) < room:
            if not (request := self.waiting.popleft()).cancelled:
                arrivals.append(request)
        self._isolating(self._route, arrivals)
        self._routed += [request for request in arrivals if not request.done]
        starting = self._fitting()
        self._isolating(self._start, starting)
        self.running += starting
        return [request for request in arrivals if request.done] + starting

    def _advance(self) -> list[Request]:
        moving = [request for request in self.running if not request.done]
        try:
            self.runner.advance([r.generation for r in moving if r.generation])
        except Exception as error:  # The shared state is spoilt, so these answers are lost.
            self.runner.advance([])
            for request in moving:
                request.error = error
        self.running = moving
        return moving

    def _route(self, requests: list[Request]) -> None:
        samples = {r: r.row for r in requests if isinstance(r.row, Sample)}
        views = any(request.route is None for request in samples)
        past = not all(request.route_only for request in samples)
        rows = self.runner.encode([*samples.values()], views=views, past=past) if samples else []
        for request, row in zip(samples, rows, strict=True):
            request.row = row
        for request in requests:
            if request.route is None and isinstance(request.row, Encoded):
                began = time.perf_counter()
                (route,) = request.knowledge.router.route(stack([request.row.features]))
                if request.expert != AUTO:
                    shares = {} if request.expert == BASE else {request.expert: 1.0}
                    route = replace(route, shares=shares)
                request.route = route
                request.routing_seconds = request.row.pooling_seconds + time.perf_counter() - began

    def _fitting(self) -> list[Request]:
        """Take routed requests in order, while the batch's experts all fit in memory."""
        in_use = {expert for request in self.running for expert, _ in _mix(request)}
        taken: list[Request] = []
        while self._routed:
            in_use.update(expert for expert, _ in _mix(self._routed[0]))
            if len(in_use) > self._settings.max_experts and (taken or self.running):
                break
            if not (request := self._routed.popleft()).cancelled:
                taken.append(request)
        return taken

    def _start(self, requests: list[Request]) -> None:
        generations = {}
        for request in requests:
            assert isinstance(request.row, Encoded)
            length = request.sampling.max_tokens or request.knowledge.max_tokens
            sampling = replace(request.sampling, max_tokens=length)
            generations[request] = Generation(
                request.row, _mix(request), request.knowledge.shared, sampling
            )
        self.runner.start(list(generations.values()))
        for request, generation in generations.items():
            request.generation = generation

    def _isolating(self, action: Callable[[list[Request]], None], requests: list[Request]) -> None:
        """Act on a batch. If that fails, act on each alone, so that only the culprit fails."""
        try:
            if requests:
                action(requests)
        except Exception as error:
            if len(requests) == 1:
                requests[0].error = error
            else:
                for request in requests:
                    self._isolating(action, [request])


def _mix(request: Request) -> Mix:
    return request.knowledge.mix(request.route) if request.route else ()
