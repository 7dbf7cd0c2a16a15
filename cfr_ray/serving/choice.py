"""One of a question's answers, and how much of it the caller has been sent."""

import secrets
import time
from dataclasses import dataclass, replace

from cfr_ray.inference.request import Request
from cfr_ray.serving.protocol import Update


@dataclass(eq=False)
class Choice:
    index: int
    request: Request
    counts_prompt: bool
    began: float
    owes_features: bool = False
    """Whether the log waits for the request's features."""
    first_token: float | None = None
    is_sent: bool = False
    _characters: int = 0
    _logprobs: int = 0

    def moved(self) -> None:
        self.first_token = self.first_token or time.perf_counter()

    def update(self) -> Update | None:
        """None if there is nothing to tell."""
        if (update := self._update()) is None or not self.owes_features:
            return update
        self.owes_features = False
        # Only heads read `detail`, which is five times as wide as the other views.
        views = {view: each for view, each in self.request.features.items() if view != "detail"}
        return replace(update, features=views)

    def _update(self) -> Update | None:
        request, made = self.request, self.request.generation
        if self.is_sent or self.first_token is None or request.error:
            return None
        self.is_sent = request.done  # Read before the text, which is final once this is true.
        cfr = request.answer().model_dump(exclude={"answer", "finish_reason"})
        if made is None:
            return Update(self.index, cfr, finish_reason="stop")
        text, logprobs = made.text[self._characters :], tuple(made.logprobs[self._logprobs :])
        self._characters += len(text)
        self._logprobs += len(logprobs)
        if not self.is_sent:
            return Update(self.index, cfr, text, logprobs)
        return Update(
            self.index,
            cfr,
            text,
            logprobs,
            made.finish_reason,
            # Nine letters and digits is the one form that Mistral's templates take back.
            tuple(replace(call, id=call.id or secrets.token_hex(5)[:9]) for call in made.calls),
            request.refusal,
            made.row.length * self.counts_prompt,
            made.cached_tokens * self.counts_prompt,
            made.tokens,
            made.outputs.get("probabilities"),
            self.first_token - self.began,
            request.routing_seconds,
        )
