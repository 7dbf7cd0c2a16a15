"""`/v1/feedback`."""

import time
from collections.abc import Collection

from pydantic import ConfigDict, Field

from cfr_ray.feedback.log.lines import FORMAT, Feedback
from cfr_ray.feedback.log.reply_id import ID_SEPARATOR, ReplyId
from cfr_ray.inference.expert_set import BASE
from cfr_ray.serving.api.body import Fields, invalid

MAX_ANSWER_CHARACTERS = 100_000


class FeedbackBody(Fields):
    model_config = ConfigDict(extra="forbid")
    id: str
    answer: str | None = Field(None, max_length=MAX_ANSWER_CHARACTERS)
    expert: str | None = None
    good: bool | None = None
    replace: bool = False
    index: int | None = Field(None, ge=0)

    @property
    def logged_id(self) -> str:
        return self.id.partition(ID_SEPARATOR)[0]

    def feedback(self, agent: str, reply: ReplyId, experts: Collection[str]) -> Feedback:
        if self.answer is None and self.expert is None and self.good is None and not self.replace:
            raise invalid("good", "give at least one of answer, expert, good and replace")
        if self.answer is not None and not self.answer.strip():
            raise invalid("answer", "it is empty. Give the right answer, or good: false")
        if self.expert not in (None, BASE, *experts):
            known = ", ".join(sorted(experts))
            raise invalid(
                "expert",
                f"no expert is named {self.expert!r:.120}. Choose from: {known}; or {BASE} for a "
                "request that belongs to none, such as one of a new domain",
            )
        if (self.index is None and reply.prompts > 1) or (self.index or 0) >= reply.prompts:
            raise invalid("index", f"say which prompt is meant, from 0 to {reply.prompts - 1}")
        return Feedback(
            format=FORMAT,
            kind="feedback",
            agent=agent,
            time=time.time(),
            id=self.logged_id,
            index=self.index or 0,
            answer=self.answer and self.answer.strip(),
            expert=self.expert,
            good=self.good,
            replaces=self.replace,
        )
