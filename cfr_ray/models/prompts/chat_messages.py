"""Turns and tools as the messages that a chat template takes, with users' text escaped."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cfr_ray.data.call_text import arguments_of, dumped, json_object, spelled
from cfr_ray.data.sample import ToolCall, Turn, check_text
from cfr_ray.errors import DataError
from cfr_ray.models.prompts.tool_calls import ID_PATTERN, CallFormat

Message = dict[str, Any]


@dataclass(frozen=True)
class MessageWriter:
    """The fields after `in_parts` say what a template does with tools. See `call_probe.py`."""

    escape: Callable[[str], str]
    in_parts: bool
    """Whether a message's content is a list of parts."""
    shows_tools: bool = False
    needs_every_key: bool = False
    """Whether it fails on a tool that has no description or no parameters."""
    calls: CallFormat | None = None
    """How the template writes calls. Without this, calls and results become ordinary text."""
    arguments_as_text: bool = False
    results_in_parts: bool = False
    no_content: str | None = ""
    """The content of a reply that only calls."""
    takes_several: bool = True
    takes_any_id: bool = True
    needs_tools: bool = False
    """Whether it writes calls only where it is given tools."""

    def write(
        self, turns: Sequence[Turn], tools: Sequence[str] = ()
    ) -> tuple[list[Message], list[Message]]:
        """The messages, and the definitions to show."""
        if self.calls is None or (self.needs_tools and not tools):
            turns = _as_text(turns)
        try:
            shown = [self._tool(tool) for tool in tools if self.shows_tools]
            return self._messages(turns), shown
        except RecursionError:
            raise DataError("broken tool or call: its JSON is nested too deeply") from None

    def reply_text(self, turn: Turn) -> str:
        """A reply as the model would write it, without the template's help."""
        if self.calls is None or not turn.calls:
            return self.escape(spelled(turn))
        calls = [
            ToolCall(self._escaped(call.name), dumped(self._arguments(call)), self._id(call.id, n))
            for n, call in enumerate(turn.calls)
        ]
        text = self.escape(turn.text) if self.calls.is_marked else ""
        return "\n".join(filter(None, [text, self.calls.write(calls)]))

    def _messages(self, turns: Sequence[Turn]) -> list[Message]:
        messages: list[Message] = []
        waiting: list[ToolCall] = []
        count = 0
        for turn in turns:
            message: Message = {"role": turn.role, "content": self._content(turn)}
            if turn.calls:
                numbered = enumerate(turn.calls, count)
                waiting = [replace(call, id=self._id(call.id, n)) for n, call in numbered]
                count += len(waiting)
                if len(waiting) > 1 and not self.takes_several:
                    text = self.reply_text(turn)
                    message["content"] = [{"type": "text", "text": text}] if self.in_parts else text
                else:
                    message["tool_calls"] = [*map(self._call, waiting)]
                    message["content"] = message["content"] if turn.text else self.no_content
            elif turn.role == "tool":
                message |= self._result(turn, waiting)
            messages.append(message)
        return messages

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        if not (self.results_in_parts if turn.role == "tool" else self.in_parts):
            return self.escape(turn.text)
        return [
            {"type": "image"} if part is None else {"type": "text", "text": self.escape(part)}
            for part in turn.parts or ("",)
        ]

    def _call(self, call: ToolCall) -> Message:
        arguments = self._arguments(call)
        function = {
            "name": self._escaped(call.name),
            "arguments": dumped(arguments) if self.arguments_as_text else arguments,
        }
        return {"id": call.id, "type": "function", "function": function}

    def _result(self, turn: Turn, waiting: list[ToolCall]) -> Message:
        """A result with no id is that of the first call that has none yet."""
        call_id = self._id(turn.call_id, 0)
        call = next((each for each in waiting if not turn.call_id or each.id == call_id), None)
        if call is None:
            return {"tool_call_id": call_id, "name": ""}
        waiting.remove(call)
        return {"tool_call_id": call.id, "name": self._escaped(call.name)}

    def _id(self, given: str, number: int) -> str:
        """The id as it is, or else one of nine characters that is made from it."""
        escaped: str = self._escaped(given)
        if given and (self.takes_any_id or re.fullmatch(ID_PATTERN, given)):
            return escaped
        return hashlib.sha256(given.encode()).hexdigest()[:9] if given else f"call{number:05}"

    def _arguments(self, call: ToolCall) -> Any:
        return self._escaped(arguments_of(call))

    def _tool(self, tool: str) -> Any:
        if (definition := json_object(tool)) is None:
            raise DataError(f"broken tool: {tool[:80]!r} is not a JSON object")
        if self.needs_every_key and isinstance(function := definition.get("function"), dict):
            function.setdefault("description", "")
            function.setdefault("parameters", {"type": "object", "properties": {}})
        return self._escaped(definition)

    def _escaped(self, value: Any) -> Any:
        """After parsing, since JSON text can spell a control token in other ways."""
        if isinstance(value, str):
            check_text(value)
            return self.escape(value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        return [self._escaped(each) for each in value] if isinstance(value, list) else value


def _as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Results, and any question right after them, make one user turn: roles must alternate."""
    written: list[Turn] = []
    follows_result = False
    for turn in turns:
        role = "user" if turn.role == "tool" else turn.role
        parts = (spelled(turn),) if turn.is_tool_use else turn.parts
        check_text(spelled(turn) if turn.calls else "")
        if follows_result and role == "user":
            written[-1] = Turn.of(role, [*written[-1].parts, *parts])
        else:
            written.append(Turn(role, parts))
        follows_result = turn.role == "tool"
    return written
