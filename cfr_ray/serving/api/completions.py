"""`/v1/completions`: going on from a text, with no chat template."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Annotated, ClassVar

from pydantic import Field

from cfr_ray.data.sample import Sample, Turn
from cfr_ray.serving.api import replies
from cfr_ray.serving.api.body import invalid, unsupported
from cfr_ray.serving.api.options import MAX_ANSWERS, Options, settle_conflicts
from cfr_ray.serving.api.replies import Json
from cfr_ray.serving.protocol import Question, Update

_Text = Annotated[str, Field(min_length=1)]


class CompletionBody(Options):
    ID_PREFIX: ClassVar[str] = "cmpl-"
    prompt: _Text | Annotated[list[_Text], Field(min_length=1, fail_fast=True)]
    max_tokens: int | None = Field(None, ge=1)
    n: int | None = Field(None, ge=1)
    logprobs: bool | Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool | None = None

    def question(self) -> Question:
        if len(self._prompts) * (self.n or 1) > MAX_ANSWERS:
            raise invalid("n", f"with its prompts, a request has at most {MAX_ANSWERS} answers")
        if self.echo and self._rivals is not None:
            raise unsupported("echo with logprobs", "needs the logprobs of the prompt")
        samples = tuple(Sample((Turn("user", (text,)),), raw=True) for text in self._prompts)
        sampling, warnings = settle_conflicts(self.sampling(self.max_tokens, self._rivals))
        return Question(
            samples,
            self.model,
            sampling,
            self.n or 1,
            warnings=tuple(warnings),
            user=self.caller,
            force=bool(self.force),
            min_confidence=self.min_confidence,
        )

    def reply(self, identity: str, updates: Sequence[Update]) -> Json:
        choices = [self._choice(update, True, Counter()) for update in updates]
        return replies.whole(self._head(identity), choices, updates)

    def events(self, identity: str, updates: replies.Updates) -> AsyncIterator[str]:
        offsets = Counter[int]()

        def choices(update: Update, first: bool) -> list[Json]:
            return [self._choice(update, first, offsets)]

        head = self._head(identity)
        return replies.chunks(head, updates, choices, include_usage=self.include_usage)

    @property
    def _prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt

    @property
    def _rivals(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)

    def _head(self, identity: str) -> Json:
        return replies.envelope(identity, "text_completion", self.model)

    def _choice(self, update: Update, first: bool, offsets: Counter[int]) -> Json:
        """`offsets` has the length of each answer's earlier tokens, and gains these."""
        tokens = [*map(replies.spelled, update.logprobs)]
        *starts, offsets[update.index] = accumulate(map(len, tokens), initial=offsets[update.index])
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [entry.logprob for entry in update.logprobs],
            "top_logprobs": [
                {replies.spelled(each): each.logprob for each in (*entry.top, entry)}
                for entry in update.logprobs
            ],
            "text_offset": starts,
        }
        echo = self._prompts[update.index // (self.n or 1)] if first and self.echo else ""
        return {
            "index": update.index,
            "text": echo + (update.refusal or update.text),
            "logprobs": None if self._rivals is None else logprobs,
            "finish_reason": "content_filter" if update.refusal else update.finish_reason,
        }
