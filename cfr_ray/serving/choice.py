"""One of a question's answers, and how much of it the caller has been sent."""

import secrets
import time
from dataclasses import dataclass, replace

from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Generation
from cfr_ray.results import Answer
from cfr_ray.serving.protocol import Update


@dataclass(eq=False)
class Choice:
    index: int
    request: Request
    counts_prompt: bool
    began: float
    owes_features: bool = False
    """Whether the log waits for the request's features."""
    classifies: bool = False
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
        request = self.request
        if self.is_sent or self.first_token is None or request.error or request.may_change:
            return None
        self.is_sent = request.done  # Read before the text, which is final once this is true.
        answer = request.answer()
        cfr, made = answer.model_dump(exclude={"answer", "finish_reason"}), request.generation
        assert request.route is not None
        candidate = request.route.candidate or request.route.expert
        labels = tuple(request.expert_set.readout_of(candidate).labels) if self.classifies else ()
        if made is None:
            route = Update(self.index, cfr, finish_reason="stop", is_route=True)
            return replace(route, candidate=candidate, labels=labels)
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
            self._probabilities(answer, made) if self.classifies else None,
            self.first_token - self.began,
            request.routing_seconds,
            is_label=request.expert_set.gives_labels(answer.expert),
            labels=labels,
            certainty=request.certainty(),
            lineage=request.expert_set.lineages.get(answer.expert or ""),
        )

    def _probabilities(self, answer: Answer, made: Generation) -> dict[str, float | None]:
        """A row that is turned away has no labels. A LoRA knows only the one that it gave."""
        if answer.expert is None:
            return {}
        if of_method := made.outputs.get("probabilities"):
            return dict(sorted(of_method.items(), key=lambda item: -item[1]))
        return dict(self.request.labels) or {made.text.strip(): answer.confidence}
