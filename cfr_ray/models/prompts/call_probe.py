"""Finding what a chat template does with tools, by giving it some and reading what it writes."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from cfr_ray.data.call_text import call_in, json_at
from cfr_ray.data.sample import ToolCall, Turn
from cfr_ray.models.prompts.chat_messages import Message, MessageWriter
from cfr_ray.models.prompts.tool_calls import ARGUMENTS, ID, NAME, CallFormat

Template = Callable[[list[Message], list[Message], bool], str]
"""Takes messages, tools, and whether to open an answer."""

_NAME, _KEY, _VALUE, _ID = "probe_tool", "probe_key", "probe_value", "probeid01"
_TEXT, _RESULT = "probe_text", "probe_result"
_SCHEMA = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "A key."}},
    "required": [_KEY],
}
_FUNCTION = {"name": _NAME, "description": "A tool.", "parameters": _SCHEMA}
_TOOLS = (json.dumps({"type": "function", "function": _FUNCTION}),)
_CALL = ToolCall(_NAME, json.dumps({_KEY: _VALUE}), _ID)
_ARGUMENTS = re.compile(rf'\{{\s*"{_KEY}":\s*"{_VALUE}"\s*\}}')
_QUESTION = Turn("user", ("Why?",))


def probe(
    template: Template, plain: MessageWriter, added: Mapping[int, Any], ends: Sequence[str]
) -> tuple[CallFormat, MessageWriter]:
    """`added` are the tokeniser's added tokens, and `ends` the texts of those that stop an answer.

    A template whose calls cannot be read back, as with arguments in XML, counts as having no
    tools: the model would follow its instructions, and no call would ever be recognised.
    """
    shown = replace(plain, shows_tools=True)
    if _NAME not in _Trial(template, shown, ends).render(_QUESTION):
        return _with_tokens(CallFormat(), added, special=False), plain
    bare = json.dumps({"type": "function", "function": {"name": _NAME}})
    needs_keys = not _Trial(template, shown, ends).render(_QUESTION, tools=[bare])
    shown, writes_calls = replace(shown, needs_every_key=needs_keys), False
    for as_text, in_parts, empty in product((False, True), (False, plain.in_parts), ("", None)):
        writer = replace(shown, calls=CallFormat(), arguments_as_text=as_text, no_content=empty)
        trial = _Trial(template, replace(writer, results_in_parts=in_parts), ends)
        exchange = trial.exchange(_CALL)
        writes_calls |= _VALUE in exchange
        # A template that wants text where it got a list or a dict prints Python's spelling.
        if _VALUE not in exchange or _RESULT not in exchange or "'probe_" in exchange:
            continue
        if found := trial.call_format():
            found = _with_tokens(found, added, special=True)
            return found, trial.fitted(found)
        if not _ARGUMENTS.search(exchange):
            break
    # Some templates list the tools, and expect calls and results within the messages' text.
    fixed = CallFormat(native=not writes_calls)
    return _with_tokens(fixed, added, special=False), shown if fixed.native else plain


def _with_tokens(form: CallFormat, added: Mapping[int, Any], *, special: bool) -> CallFormat:
    """The fixed form is escaped like users' text, so it never holds a control token."""
    text = "\0".join([form.opening, form.joint, form.closing, form.body])
    usable = {t.content: number for number, t in added.items() if special or not t.special}
    return replace(form, tokens={t: number for t, number in usable.items() if t in text})


@dataclass(frozen=True)
class _Trial:
    template: Template
    writer: MessageWriter
    ends: Sequence[str]

    def render(self, *turns: Turn, tools: Sequence[str] = _TOOLS) -> str:
        """Empty if the template refuses."""
        try:
            return self.template(*self.writer.write(turns, tools), turns[-1].role != "assistant")
        except Exception:  # A template is a program, and probing it must not stop plain chat.
            return ""

    def exchange(self, call: ToolCall, tools: Sequence[str] = _TOOLS) -> str:
        result = Turn("tool", (_RESULT,), call_id=call.id)
        return self.render(_QUESTION, Turn("assistant", (), calls=(call,)), result, tools=tools)

    def fitted(self, form: CallFormat) -> MessageWriter:
        return replace(
            self.writer,
            calls=form,
            takes_several=self._reply(_CALL, _CALL).count(ARGUMENTS) == 2,
            takes_any_id=bool(self.exchange(replace(_CALL, id="call_1"))),
            needs_tools=_VALUE not in self.exchange(_CALL, tools=()),
        )

    def call_format(self) -> CallFormat | None:
        one, two = self._reply(_CALL), self._reply(_CALL, _CALL)
        if (body := _body(one)) is None:
            return None
        opening, _, closing = one.partition(body)
        pieces = two.split(body)
        joint = pieces[1] if len(pieces) == 3 else f"{closing}\n{opening}"
        form = CallFormat(True, opening, body, joint, closing)
        if "\0" in opening + joint + closing or not (form.is_marked or body.startswith("{")):
            return None
        reads = form.parse(form.write([_CALL] * 2), _TOOLS) == ("", (replace(_CALL, id=""),) * 2)
        return form if reads else None

    def _reply(self, *calls: ToolCall) -> str:
        """What the model writes for these calls, with places for their names, arguments and ids."""
        head, _, tail = self.render(_QUESTION, Turn("assistant", (_TEXT,))).partition(_TEXT)
        whole = self.render(_QUESTION, Turn("assistant", (), calls=calls))
        starts = [s for s in (head.rstrip(), self.render(_QUESTION)) if s and whole.startswith(s)]
        reply = whole[max(map(len, starts)) :] if starts else ""
        reply = reply.rstrip().removesuffix(tail.rstrip())
        for end in self.ends:
            reply = reply.partition(end)[0]
        return _ARGUMENTS.sub(ARGUMENTS, reply.strip()).replace(_NAME, NAME).replace(_ID, ID)


def _body(reply: str) -> str | None:
    """The JSON object that holds the name and the arguments, or else from the one to the other."""
    name, arguments = reply.find(NAME), reply.find(ARGUMENTS)
    if reply.count(NAME) != 1 or reply.count(ARGUMENTS) != 1:
        return None
    # With fillers of the places' own lengths, positions in the two texts agree.
    filled = reply.replace(ARGUMENTS, "{}".ljust(len(ARGUMENTS))).replace("\0", "_")
    start = reply.rfind("{", 0, min(name, arguments))
    if start >= 0 and (found := json_at(filled, start)) and call_in(found[0]):
        return reply[start : found[1]]
    return reply[name : arguments + len(ARGUMENTS)] if name < arguments else None
