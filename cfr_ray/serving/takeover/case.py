"""One request, on a server that has a teacher."""

import hmac
from dataclasses import dataclass, field, replace
from functools import cached_property

from cfr_ray.data.sample import Sample
from cfr_ray.feedback.log import lines
from cfr_ray.serving.answering import Asking
from cfr_ray.serving.protocol import Question, Update
from cfr_ray.serving.request_log import Exchange
from cfr_ray.serving.takeover.domains import Domains
from cfr_ray.serving.takeover.envelope import Envelope
from cfr_ray.teacher.promise import Decision, Guess


@dataclass
class Case:
    kind: type[Asking]
    envelope: Envelope
    exchange: Exchange
    domains: Domains
    body: Asking | None = None
    """None, like `question`, if this server cannot parse the request."""
    question: Question | None = None
    """As the replicas are asked it. Once the task has an expert, it names that."""
    task: str | None = None
    """None if the caller's key reaches no task for it."""
    updates: list[Update] = field(default_factory=list)
    """The route of each prompt, or our own answers. Empty if no replica could take the request."""
    obstacle: str | None = None
    """Why this server cannot take the request itself."""
    decision: Decision | None = None

    @property
    def has_expert(self) -> bool:
        """Whether the task's expert takes every prompt."""
        experts = [update.cfr["expert"] for update in self.updates]
        return bool(experts) and all(expert and expert == self.task for expert in experts)

    @property
    def is_single(self) -> bool:
        """Whether it asks for one answer. The promise is about no other requests."""
        return self.question is not None and len(self.question.samples) * self.question.n == 1

    @property
    def own(self) -> Update | None:
        """The expert's one answer, if it has been made."""
        is_made = self.has_expert and self.is_single and not self.updates[0].is_route
        return self.updates[0] if is_made else None

    @cached_property
    def digest(self) -> str:
        """A checksum of the prompt, by which a repeat is known.

        It outlasts the request's line, so it has a secret key, which the log does not hold.
        """
        samples = self.question.samples if self.question else ()
        parts = [(s.turns, s.tools, [image.digest for image in s.images]) for s in samples]
        secret = (self.exchange.user_secret or "").encode()
        return hmac.digest(secret, repr(parts).encode(), "sha256").hex()[:16]

    def guess(self) -> Guess:
        """Return our own answer, as the promise reads it."""
        own = self.own
        assert own is not None
        label = own.text.strip() if own.is_label else None
        return Guess(own.certainty, label, own.cfr["release"], self.digest, self.exchange.arrived)

    def logged(self, takeover: lines.Takeover) -> Exchange:
        """Return the exchange for the log. Of a request that we cannot take, it has no prompt."""
        if self.question and self.updates:
            question = replace(self.question, expert=self.envelope.model)
        else:
            count, n = (len(self.question.samples), self.question.n) if self.question else (1, 1)
            samples = (Sample(()),) * count
            question = Question(samples, self.envelope.model, n=n, user=self.envelope.caller)
        return replace(self.exchange, question=question, takeover=takeover)

    def own_for_log(self) -> lines.OwnAnswer | None:
        if (own := self.own) is None:
            return None
        return lines.OwnAnswer(
            answer=own.text.strip(),
            calls=tuple(lines.Call(name=c.name, arguments=c.arguments, id=c.id) for c in own.calls),
            confidence=own.certainty,
            via=own.cfr["via"],
            release=own.cfr["release"],
        )
