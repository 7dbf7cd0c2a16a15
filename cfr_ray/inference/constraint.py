"""The shape that an answer must have, and its llguidance grammar. No model is needed here."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from cfr_ray.errors import InputError
from cfr_ray.extraction.schema import for_input
from cfr_ray.models.prompts.grammars import JSON_OPTIONS

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_CHARACTERS = 2**18
"""Of a schema, a pattern, or a list of choices."""


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json", "choice", "regex"]
    values: tuple[str, ...]
    """The schema as JSON, the choices, or the pattern."""

    def __post_init__(self) -> None:
        if sum(map(len, self.values)) > MAX_CHARACTERS:
            raise InputError(f"The {self.title} is over {MAX_CHARACTERS:,} characters.")

    @classmethod
    def of_schema(cls, schema: object) -> Constraint:
        if not isinstance(schema, dict):
            raise InputError('A JSON schema is an object, such as {"type": "string"}.')
        return cls("json", (json.dumps(schema),))

    @classmethod
    def of_expert(cls, schema: str, source: str) -> Constraint:
        """An expert's own schema, for a question that has this text."""
        return cls("json", (json.dumps(for_input(json.loads(schema), source), ensure_ascii=False),))

    @classmethod
    def of_choices(cls, choices: Iterable[str]) -> Constraint:
        return cls("choice", tuple(choices))

    @property
    def title(self) -> str:
        return {"json": "schema", "choice": "list of choices", "regex": "pattern"}[self.kind]

    def grammar(self, *, spaced: bool = False) -> str:
        """`spaced` allows the space with which many models open a reply."""
        if self.kind == "json":
            body = "%json " + json.dumps(json.loads(self.values[0]) | {"x-guidance": JSON_OPTIONS})
        elif self.kind == "regex":
            from llguidance import LLMatcher

            body = LLMatcher.grammar_from_regex(self.values[0])
            body = json.loads(body)["grammars"][0]["lark_grammar"].removeprefix("start:")
        else:
            body = " | ".join(json.dumps(each, ensure_ascii=False) for each in self.values)
        return f'start: {" ".join(["SPACE?"] * spaced)} body\nSPACE: " "\nbody: {body}'

    def check(self) -> None:
        """Raise InputError if it cannot be enforced."""
        self.byte_matcher()

    def byte_matcher(self) -> LLMatcher:
        return matcher(byte_tokenizer(), self.grammar(), self.title)

    def first_fitting(self, labels: Sequence[str]) -> tuple[int, str] | None:
        """The first label that can be given in this shape: its position, and that text."""
        empty, key = self.byte_matcher(), self._only_key()
        for position, label in enumerate(labels):
            forms = [label]
            if self.kind == "json":
                values = [json.dumps(label, ensure_ascii=False), label]
                forms = [*(f"{{{key}: {value}}}" for value in values if key), *values]
            for text in forms:
                trial = empty.deep_copy()
                if trial.consume_tokens(list(text.encode())) and trial.is_accepting():
                    return position, text
        return None

    def _only_key(self) -> str | None:
        """In JSON, the key under which a label is the whole answer."""
        schema: dict[str, Any] = json.loads(self.values[0]) if self.kind == "json" else {}
        first, *others = schema.get("properties") or ["answer"]
        return None if others else json.dumps(first, ensure_ascii=False)


ANY_OBJECT = Constraint.of_schema({"type": "object"})


@cache
def byte_tokenizer() -> LLTokenizer:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def matcher(tokenizer: LLTokenizer, grammar: str, title: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    made = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if made.is_error():
        cause = made.get_error().partition("\n")[0].rpartition("): ")[2].rstrip(".")
        raise InputError(f"The {title} cannot be enforced: {cause[:300]}.")
    return made
