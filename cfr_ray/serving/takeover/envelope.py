"""The few fields of a request that say who may answer it."""

from typing import Any

from pydantic import Field

from cfr_ray.inference.expert_set import AUTO, BASE
from cfr_ray.serving.api.body import Fields


class Envelope(Fields):
    """It takes any other field unread, since the teacher may know what this server does not."""

    model: str = Field(AUTO, min_length=1, max_length=256)
    teacher: bool | None = None
    force: bool | None = None
    min_confidence: float | None = Field(None, ge=0, le=1)
    stream: bool | None = None

    def unread(self) -> list[str]:
        return []

    @property
    def opts_out(self) -> bool:
        """Whether the caller asks for this agent's own answer."""
        return self.teacher is False or bool(self.force) or self.model == BASE

    @property
    def others(self) -> dict[str, Any]:
        """The rest of the body, as the caller sent it."""
        return dict(self.model_extra or {})
