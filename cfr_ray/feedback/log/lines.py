"""The log as it is stored: one JSON object a line, each with its `format`."""

import base64
import hashlib
from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, StringConstraints

from cfr_ray.config.settings import Settings
from cfr_ray.results import Via

FORMAT, TEACHER_FORMAT = 1, 2
"""Readers ignore keys that they do not know, so a line has the lowest format that reads it rightly.

Format 2 is that of a teacher's answer, and of a `Comparison`.
"""
IMAGE_NAME = r"[0-9a-f]{64}\.[a-z0-9]{3,4}"
_HALF = np.dtype("<f2")


class Call(BaseModel, frozen=True):
    name: str
    arguments: str
    id: str = ""


class Turn(BaseModel, frozen=True):
    role: str
    parts: tuple[str | None, ...]
    """Null stands for the next image."""
    calls: tuple[Call, ...] = ()
    call_id: str = ""

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if part is not None)


class OwnAnswer(BaseModel, frozen=True):
    """What a task's expert answered, whether or not the caller was sent it."""

    answer: str
    calls: tuple[Call, ...] = ()
    confidence: float | None
    via: Via
    release: int


Decision = Literal["answer", "audit", "hand_over", "stand_in"]
"""With `stand_in`, the teacher should have answered and could not, so the agent did."""


class Takeover(BaseModel, frozen=True):
    """How a server with a teacher dealt with a request."""

    task: str | None
    """The domain that learns from it. Null for a request that must not be learned."""
    decision: Decision
    teacher_model: str | None = None
    """Only where the teacher answered."""
    prompt_tokens: int = 0
    """Like `completion_tokens`, as whoever answered has counted them."""
    completion_tokens: int = 0
    own: OwnAnswer | None = None
    agreed: bool | None = None
    """Whether the teacher's answer agrees with `own`. Null if they were not compared."""
    digest: str = ""
    """Of the prompt, by which a repeated request is known."""


class Line(BaseModel, frozen=True):
    format: int
    agent: str
    time: float


class LoggedRequest(Line, frozen=True):
    """One prompt, and its answer."""

    kind: Literal["request"]
    id: str
    index: int = 0
    """Which of a completion's prompts it is."""
    user: str | None = None
    """A keyed hash of the request's `user`. It comes early, so that a torn line still has it."""
    path: str
    model: str
    """What the caller asked for: `auto`, `base`, a domain or, with a teacher, any name."""
    turns: tuple[Turn, ...]
    images: tuple[Annotated[str, StringConstraints(pattern=f"^{IMAGE_NAME}$")], ...] = ()
    tools: tuple[str, ...] = ()
    release: int
    expert: str | None
    via: Via | Literal["teacher"]
    scores: dict[str, float]
    familiarity: float
    confidence: float | None
    answer: str
    calls: tuple[Call, ...] = ()
    finish_reason: str | None
    """Null for a stream that ended early."""
    other_answers: tuple[str, ...] = ()
    """Where `n` asked for several."""
    models: str
    """The `models_digest` of the agent that made the features."""
    features: dict[str, str]
    """By view, as `packed` gives them."""
    key: str | None = None
    """The name of the key that asked."""
    key_domains: tuple[str, ...] | None = None
    """The domains that this key had, if it was limited to some."""
    takeover: Takeover | None = None
    """Only for a request that a teacher could have answered."""

    @property
    def question(self) -> str:
        return next((turn.text for turn in reversed(self.turns) if turn.role == "user"), "")

    def views(self) -> dict[str, np.ndarray]:
        return {
            view: np.frombuffer(base64.b64decode(text), _HALF).astype(np.float32)
            for view, text in self.features.items()
        }


class Comparison(Line, frozen=True):
    """A comparison that ended after its request's line was written. Reading joins the two."""

    kind: Literal["comparison"]
    id: str
    user: str | None = None
    own: OwnAnswer
    agreed: bool | None = None


class Feedback(Line, frozen=True):
    kind: Literal["feedback"]
    id: str
    index: int = 0
    answer: str | None = None
    expert: str | None = None
    good: bool | None = None
    key: str | None = None
    """The name of the key that gave it."""
    replaces: bool = False
    """Whether it replaces all earlier feedback on the reply. By itself, it withdraws that."""

    @property
    def verdict(self) -> str:
        if self.answer is None and self.expert is None and self.good is None:
            return "withdrawn"
        return "good" if self.good else "corrected" if self.answer or self.expert else "bad"


class Written(Line, frozen=True):
    """Rows that `cfr inbox --out` wrote with their answers. Learning the file settles them."""

    kind: Literal["written"]
    files: tuple[str, ...]
    rows: tuple[tuple[str, int], ...]
    """The `id` and `index` of each."""
    trainings: tuple[str, ...]
    """The checksums of the data that the agent had learned by then."""


AnyLine = Annotated[LoggedRequest | Comparison | Feedback | Written, Field(discriminator="kind")]


def dump_line(line: Line) -> bytes:
    return line.model_dump_json(exclude_defaults=True).encode() + b"\n"


def packed(features: Mapping[str, np.ndarray]) -> dict[str, str]:
    """As little-endian float16 in base64."""
    limit = float(np.finfo(_HALF).max)
    return {
        view: base64.b64encode(vector.clip(-limit, limit).astype(_HALF).tobytes()).decode()
        for view, vector in features.items()
    }


def models_digest(settings: Settings) -> str:
    """Features compare only where this is the same."""
    named = settings.router.embedders
    models = (settings.backbone.model, named["text_embedder"], named["image_embedder"])
    return hashlib.sha256(repr((settings.method, *models)).encode()).hexdigest()[:12]
