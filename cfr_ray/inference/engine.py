"""The one way to answer: embed, route and generate, with requests joining between steps."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from cfr_ray.config.settings import GenerateSettings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Mix
from cfr_ray.inference.expert_set import AUTO, BASE
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Generation, Runner
from cfr_ray.routing.moments import stack
from cfr_ray.routing.router import Router

if TYPE_CHECKING:
    from cfr_ray.models.embedders import Embedders


class Engine:
    """`submit` may be called from any thread, and `step` from one."""

    def __init__(
        self,
        load: Callable[[], Runner],
        settings: GenerateSettings,
        embedders: "Embedders | None" = None,
    ) -> None:
        """The backbone is loaded when a row first needs it."""
        self._load, self._settings, self._embedders = load, settings, embedders
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._routed: deque[Request] = deque()

    @cached_property
    def runner(self) -> Runner:
        return self._load()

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
            self._forget_answers()
            raise
        for request in requests:
            if request.error:
                raise request.error

    def step(self) -> list[Request]:
        """Start the requests that fit, or else extend every answer. Return those that moved."""
        moved = self._admit()
        if self.running and not any(r.generation and r in self.running for r in moved):
            moved += self._advance()
        return moved

    def route(self, requests: Sequence[Request]) -> None:
        """Route these, answer those that need no backbone, and encode the others for it."""
        unrouted = [request for request in requests if request.route is None]
        self._add_features(unrouted)
        by_router: dict[Router, list[Request]] = {}
        for request in unrouted:
            by_router.setdefault(request.expert_set.router, []).append(request)
        for router, batch in by_router.items():
            began = time.perf_counter()
            routes = router.route(stack([request.features for request in batch]))
            for request, route in zip(batch, routes, strict=True):
                if request.expert != AUTO:
                    shares = {} if request.expert == BASE else {request.expert: 1.0}
                    route = replace(route, shares=shares)
                request.route = route
                request.routing_seconds += time.perf_counter() - began
                request.answer_without_backbone()
        self._encode([request for request in requests if not request.done], views=False)

    def _add_features(self, requests: Sequence[Request]) -> None:
        samples = {r: r.row for r in requests if isinstance(r.row, Sample)}
        embedders, began = self._embedders, time.perf_counter()
        embedded = embedders.views([*samples.values()]) if embedders and samples else []
        seconds = time.perf_counter() - began
        lacking = [
            request
            for request, sample in samples.items()
            if request.expert_set.router.reads_prompt
            or not (embedders and embedders.suffice(sample))
        ]
        self._encode(lacking, views=True)
        for request in requests:
            if isinstance(row := request.row, Encoded):
                request.features, request.routing_seconds = dict(row.features), row.pooling_seconds
        for request, views in zip(samples, embedded, strict=False):
            request.features |= views
            request.routing_seconds += seconds

    def _encode(self, requests: Sequence[Request], *, views: bool) -> None:
        if samples := {r: r.row for r in requests if isinstance(r.row, Sample)}:
            past = (
                not all(r.route_only for r in samples) and len(samples) <= self._settings.batch_size
            )
            rows = self.runner.encode([*samples.values()], views=views, past=past)
            for request, row in zip(samples, rows, strict=True):
                request.row = row

    def _forget_answers(self) -> None:
        if "runner" in vars(self):
            self.runner.advance([])

    def _admit(self) -> list[Request]:
        self.running = [request for request in self.running if not request.done]
        if not self.running:
            self._forget_answers()
        arrivals: list[Request] = []
        room = self._settings.batch_size - len(self.running) - len(self._routed)
        while self.waiting and len(arrivals) < room:
            if not (request := self.waiting.popleft()).cancelled:
                arrivals.append(request)
        self._isolating(self.route, arrivals)
        self._routed += [request for request in arrivals if not request.done]
        starting = self._fitting()
        self._isolating(self._start, starting)
        self.running += starting
        return [request for request in arrivals if request.done] + starting

    def _advance(self) -> list[Request]:
        moving = [request for request in self.running if not request.done]
        try:
            self.runner.advance([r.generation for r in moving if r.generation])
        except Exception as error:  # The cache may be half updated, so all of the batch fails.
            self._forget_answers()
            for request in moving:
                request.error = error
        self.running = moving
        return moving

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
