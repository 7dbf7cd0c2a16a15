"""`/v1/classify`, for an agent that gives classes."""

from typing import ClassVar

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
    image: str | None = None
    messages: Messages | None = None
    top_k: int = Field(5, ge=1)

    def question(self) -> Question:
        if (self.image is None) == (self.messages is None):
            raise ApiError(400, "invalid_value", "Give either image or messages.", "image")
        messages = self.messages or [Message(role="user", content=[ImagePart.of(self.image or "")])]
        warnings = tuple(left_out(messages))
        return Question(
            (to_sample(messages),),
            self.model,
            classify=True,
            warnings=warnings,
            user=self.caller,
            force=bool(self.force),
        )

    def reply(self, identity: str, update: Update) -> Json:
        ranked = sorted((update.probabilities or {}).items(), key=lambda item: -item[1])
        labels = [{"label": label, "probability": share} for label, share in ranked[: self.top_k]]
        return {"id": identity, "labels": labels, "cfr": update.cfr}
