"""One answer's tokens: which may come next, and when the text is over."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cfr_ray.errors import InputError
from cfr_ray.extraction.evidence import field_evidence
from cfr_ray.inference.constraint import Constraint, matcher
from cfr_ray.inference.grammar import fitted, grammar_mask, mask_of
from cfr_ray.inference.incremental_text import HALF_A_CHARACTER, IncrementalText
from cfr_ray.inference.runner import Generation, Logprob
from cfr_ray.inference.sampling import SamplingState

if TYPE_CHECKING:
    import numpy as np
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
        size = vocabulary.size
        if outside := [token for token, _ in sampling.logit_bias if not 0 <= token < size]:
            raise InputError(f"logit_bias: the model has no token {outside[0]}.")
        if sampling.tools and not self._prompter.calls.native:
            generation.warnings.append(NO_TOOLS)
        self.ids: list[int] = []
        room = self._prompter.limit - len(prompt)
        self.budget = min(sampling.max_tokens or room, room)
        self.sampling_state = SamplingState(sampling, prompt, size)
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
        self._decoded = IncrementalText(self._prompter.decode, prompt[-4:] if raw else [])
        self._is_exact = bool(self._constraint and not sampling.must_call)
        """Whether the text is exactly what the grammar has seen."""
        if self._is_exact:
            self._decoded = IncrementalText(vocabulary.tokenizer.decode_str)

    def mask(self, size: int) -> np.ndarray | None:
        """Return the mask of those of `size` tokens that may come next, or None if all may."""
        if self._matcher:
            return fitted(grammar_mask(self._matcher), size)
        return fitted(mask_of(self._tree), size) if self._tree else None

    def extend(self, token: int, logprob: float, rivals: Sequence[tuple[int, float]] = ()) -> None:
        """Add a token. `rivals` are the likeliest tokens, each with its log-probability."""
        generation, sampling = self.generation, self.generation.sampling
        self.sampling_state.record(token)
        self._tree = self._tree.get(token, {})
        ended = token in self._prompter.stop_ids and bool(self._matcher or not sampling.ignore_eos)
        generation.log_chance += logprob
        self.ids.append(token)
        generation.tokens = len(self.ids)
        if sampling.logprobs is not None and not ended:
            top = tuple(self._logprob(*rival) for rival in rivals)
            generation.logprobs.append(self._logprob(token, logprob)._replace(top=top))
        if not ended:
            self._decoded.add(token)
        text = self._text()
        self._ends.append((len(text), logprob))
        if self._matcher and not ended:
            self._matcher.consume_token(token)
            ended = self._matcher.is_stopped() and not self._matcher.is_error()
        elif self._call_matcher and not ended:
            self._hold_a_begun_call(text)
        shown = len(generation.text)  # No stop string begins in what was already shown.
        if cuts := [at for stop in self._stops if (at := text.find(stop, shown)) >= 0]:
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

    def _text(self) -> str:
        """Return the text so far, without the space that opens a reply."""
        text = self._decoded.text
        if self.generation.row.raw:
            return text
        return text.removeprefix(" ") if self._is_exact else text.lstrip()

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

    def _logprob(self, token: int, logprob: float) -> Logprob:
        assert self._bytes is not None
        return Logprob(self._bytes.decode_bytes([token]), max(logprob, -9999.0))


def _settled(text: str, stops: tuple[str, ...]) -> str:
    """Hold back half a character, and an ending that may grow into a stop string."""
    text = text.rstrip(HALF_A_CHARACTER)
    held = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
    return text[: len(text) - max(held, default=0)]
