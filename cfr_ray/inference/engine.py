"""The one way to answer: embed, route and generate, with requests joining between steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, Any

from cfr_ray.config.plugins import with_defaults
from cfr_ray.data.encoded import Encoded
from cfr_ray.errors import InputError
from cfr_ray.inference.isolation import isolating
from cfr_ray.inference.request import Request
from cfr_ray.inference.routing import Routing
from cfr_ray.inference.runner import ChunkedRunner, Runner
from cfr_ray.inference.whole_prompts import WholePrompts

if TYPE_CHECKING:
    from cfr_ray.config.settings import GenerateSettings
    from cfr_ray.data.sample import Sample
    from cfr_ray.inference.expert_set import ExpertSet
    from cfr_ray.models.embedders import Embedders
    from cfr_ray.routing.router import Route

_TYPICAL_PROMPT = 64


class Engine:
    """`submit` and `prepare` may be called from any thread, and `step` from one."""

    def __init__(
        self,
        load: Callable[[], Runner | ChunkedRunner],
        settings: GenerateSettings,
        embedders: Embedders | None = None,
    ) -> None:
        """The backbone is loaded when a row first needs it."""
        self._load, self._settings = load, settings
        self.routing = Routing(embedders, lambda: self.runner)
        self._unrouted: deque[Request] = deque()
        self._waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._debt = 0
        """The tokens by which earlier steps overran their allowance, as an image makes them."""

    @cached_property
    def runner(self) -> ChunkedRunner:
        runner = self._load()
        if isinstance(runner, ChunkedRunner):
            return runner
        return WholePrompts(with_defaults(runner, Runner))

    @property
    def busy(self) -> bool:
        return bool(self._unrouted or self._waiting or self.running)

    @property
    def problem(self) -> str | None:
        """The runner's, if the backbone is loaded."""
        return self.runner.problem if "runner" in vars(self) else None

    def submit(self, request: Request) -> None:
        request.expert_set.require(request.expert)
        (self._waiting if request.route else self._unrouted).append(request)

    def prepare(self, request: Request) -> None:
        """For a routed request. Whoever calls it before `submit` spares the steps that work."""
        if request.generation is None:
            mix, sampling = request.mix, request.final_sampling
            request.generation = self.runner.prepare(request.row, mix, sampling)

    def answer(
        self,
        rows: Sequence[Sample | Encoded],
        expert_set: ExpertSet,
        routes: Sequence[Route] | None = None,
        *,
        skip_errors: bool = False,
        **options: Any,
    ) -> list[Request]:
        """Answer the rows, and return a finished request for each. `options` are a `Request`'s.

        Without `routes`, they are routed first. With `skip_errors`, a row that the model cannot
        take has its `error`, and the others are still answered.
        """
        pairs = zip(rows, routes or repeat(None), strict=False)
        requests = [Request(row, expert_set, route=route, **options) for row, route in pairs]
        with suppress(InputError) if skip_errors else nullcontext():
            self.run(requests)
        return requests

    def run(self, requests: Sequence[Request]) -> None:
        """Finish these requests, and raise the first one's error if any failed."""
        try:
            for request in requests:
                self.submit(request)
            while self.busy:
                self.step(streaming=False)
        except BaseException:  # After Ctrl-C, the next run must not finish these answers first.
            self._unrouted, self._waiting, self.running = deque(), deque(), []
            self._drop_finished()
            raise
        for request in requests:
            if request.error:
                raise request.error

    def step(self, *, streaming: bool = True) -> list[Request]:
        """Extend every running answer, and go on with the arrivals. Return those that moved.

        With `streaming`, someone waits for each token, so arrivals get only a share of a step.
        """
        self._drop_finished()
        decoding = sum(bool(r.generation and r.generation.tokens) for r in self.running)
        tokens = None
        if decoding and streaming:
            allowance = self.runner.allowance(decoding)
            tokens, self._debt = max(0, allowance - self._debt), max(0, self._debt - allowance)
        moved, spent = self._route(tokens)
        moved += self._admit()
        if self.running:
            spent += self.runner.step(self.runner.allowance(0) if tokens is None else tokens)
        self._debt = 0 if tokens is None else self._debt + max(0, spent - tokens)
        for request in self.running:
            assert request.generation is not None
            request.error = request.generation.error
            if request.done or request.generation.tokens:
                moved.append(request)
        self._drop_finished()
        return moved

    def _drop_finished(self) -> None:
        self.running = [request for request in self.running if not request.done]
        if "runner" in vars(self):
            self.runner.keep([r.generation for r in self.running if r.generation])

    def _route(self, tokens: int | None) -> tuple[list[Request], int]:
        """Return the arrivals that this finishes, and its cost. It needs no room in the batch."""
        most = self._settings.batch_size if tokens is None else -(-tokens // _TYPICAL_PROMPT)
        arrivals: list[Request] = []
        while self._unrouted and len(arrivals) < most:
            if not (request := self._unrouted.popleft()).cancelled:
                arrivals.append(request)
        costly = [*filter(self.routing.needs_backbone, arrivals)]
        for request, error in isolating(self.routing.route, arrivals):
            request.error = error
        self._waiting += [request for request in arrivals if not request.done]
        cost = sum(self.runner.cost(r.row) for r in costly if isinstance(r.row, Encoded))
        return [request for request in arrivals if request.done], cost

    def _admit(self) -> list[Request]:
        """Take requests in order, while they and their experts fit. Return those that fail."""
        in_use = {expert for request in self.running for expert, _ in request.mix}
        failed = []
        while self._waiting and len(self.running) < self._settings.batch_size:
            if not (request := self._waiting[0]).cancelled:
                in_use.update(expert for expert, _ in request.mix)
                if len(in_use) > self._settings.max_experts and self.running:
                    break
                try:
                    self.prepare(request)
                    assert request.generation is not None
                    if not self.runner.admit(request.generation):
                        break
                    self.running.append(request)
                except Exception as error:
                    request.error = error
                    failed.append(request)
            self._waiting.popleft()
        return failed
