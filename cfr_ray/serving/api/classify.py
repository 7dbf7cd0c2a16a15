"""`/v1/classify`, for an expert that gives labels."""

from typing import Any, ClassVar

from pydantic import Field

from cfr_ray.inference.expert_set import AUTO
from cfr_ray.serving.api.body import Fields
from cfr_ray.serving.api.messages import ImagePart, Message, Messages, left_out, to_sample
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.protocol import ApiError, Question, Update


class ClassifyBody(Fields):
    ID_PREFIX: ClassVar[str] = "class-"
    model: str = AUTO
    force: bool | None = None
    teacher: bool | None = None
    min_confidence: float | None = Field(None, ge=0, le=1)
    text: str | None = Field(None, min_length=1)
    image: str | None = None
    messages: Messages | None = None
    top_k: int = Field(5, ge=1)

    def question(self) -> Question:
        if (self.image is None and self.text is None) == (self.messages is None):
            message = "Give text, an image or both, or else give messages."
            raise ApiError(400, "invalid_value", message, "image")
        parts: list[Any] = [] if self.image is None else [ImagePart.of(self.image)]
        parts += [] if self.text is None else [{"type": "text", "text": self.text}]
        messages = self.messages or [Message(role="user", content=parts)]
        warnings = tuple(left_out(messages))
        return Question(
            (to_sample(messages),),
            self.model,
            classify=True,
            warnings=warnings,
            user=self.caller,
            force=bool(self.force),
            min_confidence=self.min_confidence,
        )

    def reply(self, identity: str, update: Update) -> Json:
        ranked = [*(update.probabilities or {}).items()]
        labels = [{"label": label, "probability": share} for label, share in ranked[: self.top_k]]
        return {"id": identity, "labels": labels, "cfr": update.cfr}
