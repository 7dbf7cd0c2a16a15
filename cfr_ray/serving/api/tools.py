"""The fields `tools` and `tool_choice`."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from cfr_ray.data.sample import Sample
from cfr_ray.inference.constraint import MAX_CHARACTERS
from cfr_ray.inference.runner import Sampling
from cfr_ray.serving.api.body import Fields, invalid

_Name = Annotated[str, StringConstraints(pattern=r"^[\w.:/-]{1,128}$")]


class _Function(Fields):
    name: _Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Function):
    """The Responses API puts the function's fields beside the type."""

    type: Literal["function"]
    function: _Function | None = None

    @property
    def called(self) -> str:
        if (name := (self.function or self).name) is None:
            raise invalid("tools", "a function needs a name")
        return name

    @property
    def is_strict(self) -> bool:
        return bool(self.strict or (self.function and self.function.strict))

    def definition(self) -> str:
        """Return what the model is shown, as JSON."""
        fields = (self.function or self).model_dump(include={"name", "description", "parameters"})
        given = {key: value for key, value in fields.items() if value is not None}
        return json.dumps({"type": "function", "function": given}, ensure_ascii=False)


_Tools = Annotated[list[_Tool], Field(max_length=512, fail_fast=True)]


class _Allowed(Fields):
    mode: Literal["auto", "required"] | None = None
    tools: _Tools | None = None


class _AllowedChoice(_Allowed):
    """The Responses API puts the mode and the tools beside the type."""

    type: Literal["allowed_tools"]
    allowed_tools: _Allowed | None = None


class ToolOptions(Fields):
    tools: _Tools | None = None
    tool_choice: (
        Literal["none", "auto", "required"]
        | Annotated[_Tool | _AllowedChoice, Field(discriminator="type")]
        | None
    ) = None
    parallel_tool_calls: bool | None = None

    def with_tools(self, sample: Sample, sampling: Sampling) -> tuple[Sample, Sampling]:
        """Add the tools that the model is shown, and those that it may or must call."""
        tools = {tool.called: tool.definition() for tool in self.tools or ()}
        if len(tools) < len(self.tools or ()):
            raise invalid("tools", "two of them have the same name")
        if sum(map(len, tools.values())) > 4 * MAX_CHARACTERS:
            raise invalid("tools", f"they are over {4 * MAX_CHARACTERS:,} characters")
        choice = self.tool_choice
        if isinstance(choice, _AllowedChoice):
            allowed = choice.allowed_tools or choice
            if allowed.mode is None or allowed.tools is None:
                raise invalid("tool_choice", "allowed_tools needs a mode and tools")
            tools, choice = _chosen(tools, allowed.tools), allowed.mode
        if isinstance(choice, _Tool):
            only = tuple(_chosen(tools, [choice]).values())
            sampling = replace(sampling, tools=only, must_call=True, several_calls=False)
        elif choice == "required" and not tools:
            raise invalid("tool_choice", "a call is required, and there are no tools")
        elif choice == "none" or not tools:
            return sample, sampling
        else:
            strict = {tool.called for tool in self.tools or () if tool.is_strict}
            sampling = replace(
                sampling,
                tools=tuple(tools.values()),
                strict_tools=tuple(name for name in tools if name in strict),
                must_call=choice == "required",
                several_calls=self.parallel_tool_calls is not False,
            )
        return replace(sample, tools=tuple(tools.values())), sampling

    def tool_warnings(self) -> list[str]:
        """Return a warning, if the tools have fields that nothing reads."""
        parts = [part for tool in self.tools or () for part in (tool, tool.function) if part]
        names = sorted({name for part in parts for name in part.unread()})[:10]
        return [f"These fields of the tools were left out: {', '.join(names)}."] if names else []


def _chosen(definitions: dict[str, str], chosen: list[_Tool]) -> dict[str, str]:
    for tool in chosen:
        if tool.called not in definitions:
            raise invalid("tool_choice", f"{tool.called} is not among the tools")
    return {tool.called: definitions[tool.called] for tool in chosen}
