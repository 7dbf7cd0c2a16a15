"""The fields that say how to generate, which all three routes share."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from cfr_ray.errors import InputError
from cfr_ray.inference.constraint import Constraint
from cfr_ray.inference.expert_set import AUTO
from cfr_ray.inference.runner import Sampling
from cfr_ray.serving.api.body import Fields, invalid, unsupported

MAX_ANSWERS = 128
_ANY_OBJECT = {"type": "object"}
_Stop = Annotated[str, StringConstraints(max_length=256)]
_TokenId = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]
_Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, fail_fast=True)]


class JsonSchema(Fields):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(JsonSchema):
    """The Responses API, and llama.cpp's clients, put the schema beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> Constraint | None:
        schema = (self.json_schema or self).schema_
        if self.type == "json_schema" and schema is None:
            raise InputError("json_schema needs a schema")
        if self.type == "text":
            return None
        return Constraint.of_schema(_ANY_OBJECT if schema is None else schema)


class _StructuredOutputs(Fields):
    """vLLM's."""

    choice: _Choices | None = None
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None

    def constraints(self) -> list[Constraint]:
        for name in self.unread():
            raise unsupported(f"structured_outputs.{name}")
        try:
            schema = json.loads(self.json_) if isinstance(self.json_, str) else self.json_
        except (ValueError, RecursionError):
            raise InputError("its json is not valid JSON") from None
        schemas = [schema] * (self.json_ is not None) + [_ANY_OBJECT] * bool(self.json_object)
        found = [Constraint.of_schema(each) for each in schemas]
        found += [Constraint.of_choices(self.choice)] if self.choice else []
        return found + ([Constraint("regex", (self.regex,))] if self.regex else [])


class _StreamOptions(Fields):
    include_usage: bool | None = None


class Options(Fields):
    model: str = AUTO
    force: bool | None = None
    teacher: bool | None = None
    min_confidence: float | None = Field(None, ge=0, le=1)
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: (
        Annotated[dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)]
        | None
    ) = None
    seed: int | None = None
    ignore_eos: bool | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16, fail_fast=True)] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_choice: _Choices | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return Sampling(
            max_tokens,
            self.temperature or 0.0,
            1.0 if self.top_p is None else self.top_p,
            self.seed,
            tuple(filter(None, stops)),
            bool(self.ignore_eos),
            top_k=max(0, self.top_k or 0),
            min_p=self.min_p or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            repetition_penalty=self.repetition_penalty or 1.0,
            logit_bias=tuple((int(k), bias) for k, bias in (self.logit_bias or {}).items() if bias),
            logprobs=logprobs,
            constraint=self._constraint(),
        )

    def _constraint(self) -> Constraint | None:
        name = "response_format"
        try:
            found = [self.response_format.constraint() if self.response_format else None]
            name = "structured_outputs"
            # Before structured_outputs, vLLM had a field for each kind.
            older = _StructuredOutputs.model_construct(
                choice=self.guided_choice, json=self.guided_json, regex=self.guided_regex
            )
            for each in filter(None, (self.structured_outputs, older)):
                found += each.constraints()
        except InputError as error:
            raise invalid(name, error) from None
        if len(distinct := set(filter(None, found))) > 1:
            raise invalid(name, "give one constraint only, here or in response_format")
        return next(iter(distinct), None)


def settle_conflicts(sampling: Sampling) -> tuple[Sampling, list[str]]:
    """A required call goes before a constraint, and either before what could cut it short."""
    warnings = []
    if sampling.must_call and sampling.constraint:
        warnings.append("A tool had to be called, so the answer's format was left out.")
        sampling = replace(sampling, constraint=None)
    if sampling.constraint and sampling.tools:
        warnings.append("The answer had to have a format, so no tool could be called.")
        sampling = replace(sampling, tools=(), strict_tools=())
    if sampling.is_constrained and (sampling.stop or sampling.ignore_eos):
        warnings.append("The answer had to have a shape, so stop and ignore_eos were left out.")
        sampling = replace(sampling, stop=(), ignore_eos=False)
    return sampling, warnings
