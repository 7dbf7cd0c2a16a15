"""vLLM's streamed chunks, gathered into a generation."""

import json
import math
from typing import Any

from cfr_ray.data.sample import ToolCall
from cfr_ray.extraction.evidence import field_evidence
from cfr_ray.inference.runner import Generation, Logprob
from cfr_ray.inference.sequence import FIRST_CALL_ONLY
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.serving.upstream.request_body import Json, forces_arguments


class ReplyStream:
    def __init__(self, made: Generation, prompter: Prompter, source: str) -> None:
        """`source` is the question's text, from which fields may be copied."""
        self._made, self._prompter, self._source = made, prompter, source
        self._ends: list[tuple[int, float]] = []
        self._text, self._calls = "", dict[int, dict[str, str]]()
        self.reason: str | None = None
        self._arguments_only = forces_arguments(made.sampling, prompter)
        self._parses_calls = bool(made.sampling.tools) and not prompter.calls.native

    def take(self, chunk: Json) -> bool:
        """Return whether it had a token."""
        made = self._made
        if usage := chunk.get("usage"):
            made.row.length, made.tokens = usage["prompt_tokens"], usage["completion_tokens"]
            made.cached_tokens = (usage.get("prompt_tokens_details") or {}).get(
                "cached_tokens"
            ) or 0
        if not chunk["choices"]:
            return False
        (choice,) = chunk["choices"]
        delta = choice.get("delta") or {}
        new = choice.get("text") or delta.get("content") or ""
        self._text += new
        if delta.get("reasoning") and _REASONING not in made.warnings:
            made.warnings.append(_REASONING)
        for part in delta.get("tool_calls") or ():
            call = self._calls.setdefault(part["index"], {"name": "", "arguments": ""})
            for key in call:
                call[key] += (part.get("function") or {}).get(key) or ""
        self.reason = choice.get("finish_reason") or self.reason
        self._add_logprobs(choice, has_text=bool(new))
        if not self._arguments_only:
            settled = self._prompter.calls.settled if self._parses_calls else str
            made.text = settled(self.text)
        return bool(new or delta.get("tool_calls"))

    def rescore(self, tokens: list[tuple[int, float]]) -> None:
        """Take the log-probabilities from `Scoring`. With none, the answer has no confidence."""
        self._ends = tokens
        self._made.log_chance = sum(logprob for _, logprob in tokens) if tokens else math.nan
        if not tokens:
            self._made.warnings.append(_NOT_SCORED)

    def finish(self) -> None:
        made, text = self._made, self.text
        sampling = made.sampling
        calls = [ToolCall(**call) for call in self._calls.values()]
        if self._arguments_only:
            text, calls = "", [ToolCall(json.loads(sampling.tools[0])["function"]["name"], text)]
        elif self._parses_calls and not calls:
            form = self._prompter.calls
            parse = form.parse_cut if self.reason == "length" else form.parse
            text, parsed = parse(text, sampling.tools)
            calls = list(parsed)
        if len(calls) > 1 and not sampling.several_calls:
            calls = calls[:1]
            made.warnings.append(FIRST_CALL_ONLY)
        if not sampling.must_call and any(call.name in sampling.strict_tools for call in calls):
            made.warnings.append(_NOT_STRICT)
        if (schema := made.own_schema) and self._ends:
            made.fields = field_evidence(text, self._ends, schema, self._source)
        made.text, made.calls = text, tuple(calls)
        made.finish_reason = "length" if self.reason == "length" else "stop"

    @property
    def text(self) -> str:
        """The answer so far, without the space that opens a chat reply."""
        return self._text if self._made.row.raw else self._text.lstrip()

    def _add_logprobs(self, choice: Json, *, has_text: bool) -> None:
        made, given = self._made, choice.get("logprobs") or {}
        rivals = made.sampling.logprobs
        if "tokens" in given:
            columns = given["tokens"], given["token_logprobs"], given["top_logprobs"]
            entries = [
                Logprob(
                    token.encode(), value, tuple(Logprob(k.encode(), top[k]) for k in top or ())
                )
                for token, value, top in zip(*columns, strict=True)
            ]
        else:
            entries = [*map(_entry, given.get("content") or ())]
        made.log_chance += sum(entry.logprob for entry in entries)
        end = len(self.text)
        for entry in reversed(entries):  # A chunk may have several tokens.
            self._ends.append((end, entry.logprob))
            end -= len(entry.token.decode(errors="ignore"))
        is_stop_token = choice.get("finish_reason") == "stop" and not has_text
        for entry in entries[: -1 if is_stop_token else None] if rivals is not None else ():
            likeliest = sorted(entry.top, key=lambda each: -each.logprob)[:rivals]
            made.logprobs.append(entry._replace(top=tuple(likeliest)))


_REASONING = "The upstream server set the model's reasoning apart, and it was left out."
_NOT_SCORED = "The upstream server could not score this answer, so it has no confidence."
_NOT_STRICT = (
    "The upstream server holds only a required or named call to its schema, so strict had no "
    "effect. Check the call."
)


def _entry(given: dict[str, Any]) -> Logprob:
    token = bytes(given.get("bytes") or given["token"].encode())
    return Logprob(token, given["logprob"], tuple(map(_entry, given.get("top_logprobs") or ())))
