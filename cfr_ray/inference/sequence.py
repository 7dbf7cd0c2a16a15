"""One answer's tokens: which may come next, and when the text is over."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cfr_ray.errors import InputError
from cfr_ray.extraction.evidence import field_evidence
from cfr_ray.inference.constraint import Constraint, matcher
from cfr_ray.inference.grammar import allowed_tokens
from cfr_ray.inference.runner import Generation, Logprob
from cfr_ray.inference.sampling import Sampler

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from cfr_ray.models.prompts.prompter import Prompter

NO_TOOLS = "The model's chat template has no tools, so their descriptions were left out."
FIRST_CALL_ONLY = "The model made several calls. Only the first is given."
NOT_STRICT = (
    "A strict tool was called in a way that could not be held to its schema. Check the call."
)


class Vocabulary:
    """The bytes of each token. Reading them takes a second, so it waits for the first need."""

    def __init__(self, prompter: Prompter, size: int) -> None:
        self.prompter, self.size = prompter, size
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    @property
    def tokenizer(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer

        with self._lock:
            own, ends = self.prompter.tokenizer, self.prompter.stop_ids
            self._tokenizer = self._tokenizer or from_tokenizer(own, max(self.size, len(own)), ends)
        return self._tokenizer


class TokenSequence:
    def __init__(self, generation: Generation, vocabulary: Vocabulary) -> None:
        raw = generation.row.raw  # Then the answer goes on from its prompt, opening space and all.
        self.generation, self._prompter = generation, vocabulary.prompter
        sampling, prompt = generation.sampling, generation.row.tensors["ids"].tolist()
        if outside := [token for token, _ in sampling.logit_bias if token >= vocabulary.size]:
            raise InputError(f"logit_bias: the model has no token {outside[0]}.")
        if sampling.tools and not self._prompter.calls.native:
            generation.warnings.append(NO_TOOLS)
        self.ids: list[int] = []
        room = self._prompter.limit - len(prompt)
        self.budget = min(sampling.max_tokens or room, room)
        self._sampler, self._context = Sampler(sampling, prompt), prompt[-4:] if raw else []
        self._stops = () if sampling.is_constrained else sampling.stop
        self._source = self._prompter.decode(prompt) if generation.own_schema else ""
        """The prompt's text, from which fields may be copied."""
        self._ends: list[tuple[int, float]] = []
        """For each token: the text's length after it, and its log-probability."""
        self._constraint = sampling.constraint
        if schema := generation.own_schema:
            self._constraint = Constraint.of_expert(schema, self._source)
        self._matcher = self._matcher_for(vocabulary, raw=raw)
        self._call_matcher = self._call_matcher_for(vocabulary)
        """It becomes `_matcher` if the model begins a call of its own accord."""
        needs_bytes = self._matcher or self._call_matcher or sampling.logprobs is not None
        self._bytes = vocabulary.tokenizer if needs_bytes else None
        choices = [expert.choices for expert, _ in generation.mix]
        is_closed = choices and all(choices) and not (self._matcher or raw)
        self._tree: dict[int, Any] = (
            self._prompter.token_tree(sum(choices, ())) if is_closed else {}
        )
        """Of a closed set: the tokens that may come next, each with those after it."""

    def extend(self, logprobs: Tensor, logits: Tensor, likeliest: int) -> None:
        generation, sampling = self.generation, self.generation.sampling
        allowed = self._allowed(len(logits))
        is_free = allowed is None and self._sampler.is_greedy
        token = likeliest if is_free else self._sampler.choose(logits, allowed)
        self._tree = self._tree.get(token, {})
        ended = token in self._prompter.stop_ids and bool(self._matcher or not sampling.ignore_eos)
        generation.log_chance += (log_chance := float(logprobs[token]))
        self.ids.append(token)
        generation.tokens = len(self.ids)
        if sampling.logprobs is not None and not ended:
            generation.logprobs.append(self._logprob(logprobs, token, sampling.logprobs))
        text = self._text(self.ids[:-1] if ended else self.ids)
        self._ends.append((len(text), log_chance))
        if self._matcher and not ended:
            self._matcher.consume_token(token)
            ended = self._matcher.is_stopped() and not self._matcher.is_error()
        elif self._call_matcher and not ended:
            self._hold_a_begun_call(text)
        if cuts := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._finish(text[: min(cuts)], "stop")
        elif ended:
            self._finish(text, "stop")
        elif len(self.ids) >= self.budget:
            if self.budget < (sampling.max_tokens or 0):
                limit = f"{self._prompter.limit:,} tokens with the prompt (backbone.max_tokens)"
                generation.warnings.append(f"The answer was cut at the limit of {limit}.")
            self._finish(text, "length")
        else:
            text = _settled(text, self._stops)
            generation.text = self._prompter.calls.settled(text) if sampling.tools else text

    def _matcher_for(self, vocabulary: Vocabulary, *, raw: bool) -> LLMatcher | None:
        sampling = self.generation.sampling
        if sampling.must_call:
            grammar = self._prompter.calls.grammar(sampling.tools, several=sampling.several_calls)
            return matcher(vocabulary.tokenizer, grammar, "tool's schema")
        if constraint := self._constraint:
            return matcher(
                vocabulary.tokenizer, constraint.grammar(spaced=not raw), constraint.title
            )
        return None

    def _call_matcher_for(self, vocabulary: Vocabulary) -> LLMatcher | None:
        sampling = self.generation.sampling
        if self._matcher or not sampling.strict_tools:
            return None
        grammar = self._prompter.calls.grammar(
            sampling.tools, several=sampling.several_calls, strict=sampling.strict_tools
        )
        return matcher(vocabulary.tokenizer, grammar, "tool's schema")

    def _hold_a_begun_call(self, text: str) -> None:
        assert self._call_matcher and self._bytes
        if (begun := self._prompter.calls.begun(text)) is not None:
            ids = self._prompter.calls.token_ids(begun, self._bytes.greedy_tokenize)
            if self._call_matcher.try_consume_tokens(ids) == len(ids):
                self._matcher = self._call_matcher
            self._call_matcher = None

    def _allowed(self, size: int) -> Tensor | None:
        if self._matcher:
            return torch.from_numpy(allowed_tokens(self._matcher)[:size].nonzero()[0])
        return torch.tensor([*self._tree]) if self._tree else None

    def _text(self, ids: list[int]) -> str:
        sampling = self.generation.sampling
        if self._constraint and self._bytes and not sampling.must_call:
            text = self._bytes.decode_str(ids)  # Exactly what the grammar has seen.
            return text if self._context else text.removeprefix(" ")
        if not self._context:
            return self._prompter.decode(ids).lstrip()
        decode = self._prompter.decode
        return decode(self._context + ids)[len(decode(self._context)) :]

    def _finish(self, text: str, reason: str) -> None:
        generation, sampling = self.generation, self.generation.sampling
        if sampling.tools:
            form = self._prompter.calls
            parse = form.parse_cut if reason == "length" else form.parse
            text, calls = parse(text, sampling.tools)
            if not self._matcher and any(call.name in sampling.strict_tools for call in calls):
                generation.warnings.append(NOT_STRICT)
            generation.calls = calls if sampling.several_calls else calls[:1]
            if len(calls) > len(generation.calls):
                generation.warnings.append(FIRST_CALL_ONLY)
        if schema := generation.own_schema:
            generation.fields = field_evidence(text, self._ends, schema, self._source)
        generation.text, generation.finish_reason = text, reason

    def _logprob(self, logprobs: Tensor, token: int, rivals: int) -> Logprob:
        def entry(token: int, logprob: float) -> Logprob:
            assert self._bytes is not None
            return Logprob(self._bytes.decode_bytes([token]), max(logprob, -9999.0))

        values, ids = logprobs.topk(rivals)
        top = tuple(map(entry, ids.tolist(), values.tolist()))
        return entry(token, float(logprobs[token]))._replace(top=top)


def _settled(text: str, stops: tuple[str, ...]) -> str:
    """Hold back half a character, and an ending that may grow into a stop string."""
    text = text.rstrip("\ufffd")
    held = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(held, default=0)]
