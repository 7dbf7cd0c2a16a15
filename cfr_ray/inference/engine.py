"""The one way to answer: encode, route and generate, with requests joining between steps."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cfr_ray.config.settings import GenerateSettings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Mix
from cfr_ray.inference.expert_set import AUTO, BASE, ExpertSet
from cfr_ray.inference.runner import Generation, Runner, Sampling
from cfr_ray.results import Answer
from cfr_ray.routing.moments import stack
from cfr_ray.routing.router import Route, Router


@dataclass(eq=False)
class Request:
    row: Sample | Encoded
    expert_set: ExpertSet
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

    def answer(self) -> Answer:
        assert self.route is not None
        return Answer(
            answer=self.generation.text.strip() if self.generation else None,
            expert=self.route.expert,
            scores=self.route.scores,
            familiarity=self.route.familiarity,
            release=self.expert_set.release,
        )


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
        request.expert_set.require(request.expert)
        self.waiting.append(request)

    def run(self, requests: Sequence[Request]) -> None:
        """Finish these requests, and raise the first one's error if any failed."""
        try:
            for request in requests:
                self.submit(request)
            while self.busy:
                self.step()
        except BaseException:  # After Ctrl-C, the next run must not finish these answers first.
            self.waiting, self._routed, self.running = deque(), deque(), []
            self.runner.advance([])
            raise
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
        except (
            Exception
        ) as error:  # The batch's cache may be half updated, so all its answers fail.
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
        by_router: dict[Router, dict[Request, Encoded]] = {}
        for request in requests:
            if request.route is None and isinstance(request.row, Encoded):
                by_router.setdefault(request.expert_set.router, {})[request] = request.row
        for router, batch in by_router.items():
            began = time.perf_counter()
            routes = router.route(stack([row.features for row in batch.values()]))
            for (request, row), route in zip(batch.items(), routes, strict=True):
                if request.expert != AUTO:
                    shares = {} if request.expert == BASE else {request.expert: 1.0}
                    route = replace(route, shares=shares)
                request.route = route
                request.routing_seconds = row.pooling_seconds + time.perf_counter() - began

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
            length = request.sampling.max_tokens or request.expert_set.max_tokens
            sampling = replace(request.sampling, max_tokens=length)
            generations[request] = Generation(request.row, _mix(request), sampling)
        self.runner.start(list(generations.values()))
        for request, generation in generations.items():
            request.generation = generation

    def _isolating(self, action: Callable[[list[Request]], None], requests: list[Request]) -> None:
        """Act on a batch. If that fails, act on each alone, so that only the bad one fails."""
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
    return request.expert_set.mix(request.route) if request.route else ()
