"""What passes between the ingress and a replica."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cfr_ray.data.sample import Sample, ToolCall
from cfr_ray.inference.lineage import Lineage
from cfr_ray.inference.runner import Logprob, Sampling


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, retry_seconds: int = 1
    ) -> None:
        super().__init__(status, code, message, param)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.retry_seconds = retry_seconds

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


def no_release(problems: Iterable[str]) -> ApiError:
    """The error of a server whose release has ended."""
    causes = "".join(f": {problem}" for problem in [*problems][-1:])
    message = f"The server has no release to answer from{causes}. Start it on another release."
    return ApiError(503, "release_ended", message)


@dataclass(frozen=True)
class Question:
    samples: tuple[Sample, ...]
    """Only a completion has several."""
    expert: str
    sampling: Sampling = Sampling()
    n: int = 1
    """Answers to each sample."""
    route_only: bool = False
    classify: bool = False
    warnings: tuple[str, ...] = ()
    user: str | None = None
    """The caller's own name for whoever asks. It decides between a champion and its canary."""
    force: bool = False
    """Let the expert answer, even if the question is unfamiliar or lacks its image."""
    min_confidence: float | None = None
    key_name: str | None = None
    domains: frozenset[str] | None = None
    """Those of the caller's key, if it is limited to some."""
    is_trial: bool = False
    """Whether the caller may never be sent the answers, so that the metrics leave them out."""
    may_generate: bool = True
    """If not, an answer that needs the backbone is left unmade, and its update is only a route."""


@dataclass(frozen=True)
class Update:
    """What is new in one answer since its last update."""

    index: int
    cfr: dict[str, Any]
    text: str = ""
    logprobs: tuple[Logprob, ...] = ()
    finish_reason: str | None = None
    calls: tuple[ToolCall, ...] = ()
    """Like `refusal`, they come whole, with the `finish_reason`."""
    refusal: str | None = None
    prompt_tokens: int = 0
    """Like `cached_tokens`, given only for a sample's first answer."""
    cached_tokens: int = 0
    completion_tokens: int = 0
    probabilities: dict[str, float | None] | None = None
    """For `/v1/classify`: by label, the best first."""
    first_token_seconds: float = 0.0
    routing_seconds: float = 0.0
    features: dict[str, np.ndarray] = field(default_factory=dict)
    """What the router read. Only an answer's first update has them, and only for the log."""
    is_route: bool = False
    """Whether it has only the route, and no answer."""
    candidate: str | None = None
    """For a route: the domain that was named or nearest, even if it turned the request away."""
    is_label: bool = False
    """Whether the answer is one of a closed set."""
    labels: tuple[str, ...] = ()
    """For `/v1/classify`: all that the candidate knows."""
    certainty: float | None = None
    """What a task's promise sets its limit on. See `Request.certainty`."""
    lineage: Lineage | None = None
    """That of the expert which answered."""


@dataclass(frozen=True)
class ReplicaState:
    name: str
    release: int | None
    """None if it has no release that it may answer from. Then `problems` says why."""
    experts: list[str]
    merged_into: dict[str, str]
    has_base: bool
    problems: list[str]
    running: int
    waiting: int
    batch_sizes: dict[int, int]
    """How many steps ran at each batch size."""
    canary: int | None = None
    """The challenger that answers a share of the requests."""
    canary_experts: Mapping[str, str] = field(default_factory=dict)
    """From each name that the challenger knows to the domain that answers to it."""
    need_images: tuple[str, ...] = ()
    """The domains in which every training row had an image."""
    by_name: tuple[str, ...] = ()
    """The domains that take a request only if it names them."""
    barred: tuple[str, ...] = ()
    """The domains that any release which it has loaded bars from a teacher."""
    lineages: Mapping[str, Lineage] = field(default_factory=dict)

    def names(self, reaches: Callable[[str], bool]) -> set[str]:
        """Return all by which a caller may ask for an expert of either release."""
        pairs = [*self.merged_into.items(), *self.canary_experts.items()]
        pairs += [(name, name) for name in self.experts]
        return {name for name, domain in pairs if reaches(name) and reaches(domain)}
