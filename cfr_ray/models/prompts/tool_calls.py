"""How a model writes tool calls: writing them, reading them back, and holding a model to them."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cfr_ray.data.call_text import CLOSING, OPENING, call_in, dumped, json_at, json_object
from cfr_ray.data.sample import ToolCall
from cfr_ray.errors import DataError
from cfr_ray.models.prompts.grammars import JSON_OPTIONS

NAME, ARGUMENTS, ID = "\0name\0", "\0arguments\0", "\0id\0"
"""The places in `CallFormat.body`."""
ID_PATTERN = "[a-zA-Z0-9]{9}"
"""The only ids that Mistral's templates take."""
_PLACE = re.compile(f"({NAME}|{ARGUMENTS}|{ID})")
_PIECE = re.compile(rf"{ID}|<[^<>\s]+>|\[[A-Z_/]+\]|\w+|\S")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `opening`, each one's `body` with `joint` between, and `closing`.

    The defaults are the fixed form of `data/call_text.py`.
    """

    native: bool = False
    """Whether the chat template shows the tools' definitions to the model."""
    opening: str = OPENING
    body: str = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
    """A JSON object, or else the name first and the arguments last."""
    joint: str = f"{CLOSING}\n{OPENING}"
    closing: str = CLOSING
    tokens: Mapping[str, int] = field(default_factory=dict)
    """The pieces of these texts that are the tokeniser's added tokens, with their ids."""

    @property
    def is_marked(self) -> bool:
        """Whether a marker opens the calls. Bare JSON is a call only at an answer's start."""
        return bool(self.opening.strip("[ \n"))

    def write(self, calls: Sequence[ToolCall]) -> str:
        return self.opening + self.joint.join(map(self._body_of, calls)) + self.closing

    def parse(self, text: str, tools: Sequence[str]) -> tuple[str, tuple[ToolCall, ...]]:
        """A finished answer's content and its calls, which have no ids."""
        names = {_function(tool)["name"] for tool in tools}
        content, calls, done, at = "", list[ToolCall](), 0, 0
        while opened := self._opening.search(text, at):
            found, end = self._calls_at(text, opened.end(), names)
            if found:
                content, done = content + text[done : opened.start()], end
                calls += found
            at = end if found else opened.start() + 1
            if not self.is_marked:
                break
        return ((content + text[done:]).rstrip(), tuple(calls)) if calls else (text, ())

    def parse_cut(self, text: str, tools: Sequence[str]) -> tuple[str, tuple[ToolCall, ...]]:
        """Like `parse`, for an answer that reached its length limit.

        The last call's arguments may be unfinished. A call that is cut before them stays content.
        """
        content, whole = self.parse(text, tools)
        start, named, middle = self.body.partition(ARGUMENTS)[0].partition(NAME)
        if not (named and (opened := self._opening.search(content))):
            return content, whole
        names = {_function(tool)["name"] for tool in tools}
        head = re.compile(rf"{_loosely(start)}\s*([\w.:/-]+)\s*{_loosely(middle)}\s*")
        calls, begun = list[ToolCall](), head.match(content, opened.end())
        while begun and begun[1] in names:
            found = json_at(content, begun.end())
            calls.append(ToolCall(begun[1], dumped(found[0]) if found else content[begun.end() :]))
            begun = head.search(content, found[1]) if found else None
        return content[: opened.start()].rstrip() if calls else content, (*whole, *calls)

    def begun(self, text: str) -> str | None:
        """Return the call that an unfinished answer has begun, spaced as `grammar` expects.

        None if it has begun none. Bare JSON counts from its first key, such as `{"name`.
        """
        lead = self.opening
        if not self.is_marked:
            lead += self.body.partition(NAME)[0].rstrip('": ')
        start = "" if self.is_marked else r"\A\s*"
        found = re.search(start + _loosely(lead), text) if lead.strip() else None
        return lead.rstrip() + text[found.end() :] if found else None

    def token_ids(self, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """Return the ids that spell `text` for `grammar`. `tokenize` spells its ordinary parts."""
        ids = []
        for piece in _split_at(self.tokens, text):
            ids += [self.tokens[piece]] if piece in self.tokens else tokenize(piece)
        return ids

    def settled(self, text: str) -> str:
        """The start of an unfinished answer that is content, however the answer goes on."""
        marker = _PIECE.findall(self.opening + "{")[0]
        if not self.is_marked:
            return "" if text.lstrip().startswith(marker) else text.rstrip()
        text, found, _ = text.partition(marker)
        begun = [] if found else [n for n in range(len(marker)) if text.endswith(marker[:n])]
        return text[: len(text) - max(begun, default=0)].rstrip()

    def grammar(
        self, tools: Sequence[str], *, several: bool, strict: Collection[str] | None = None
    ) -> str:
        """For llguidance: a call of one of these tools or, with `several`, any number but none.

        With `strict`, only the tools of these names are held to their schemas.
        """
        if not (functions := [*map(_function, tools)]):
            raise DataError("no tools: a call needs at least one")
        more = f"({self._symbols(self.joint)} call)*" if several else ""
        rules = [
            f'start: " "? {self._symbols(self.opening)} call {more} {self._symbols(self.closing)}',
            "call: " + " | ".join(f"call_{number}" for number in range(len(functions))),
        ]
        for number, function in enumerate(functions):
            body = self.body.replace(NAME, self._name(function["name"]))
            rules.append(f"call_{number}: {self._symbols(body, f'arguments_{number}')}")
            is_held = strict is None or function["name"] in strict
            schema = arguments_schema(tools[number]) if is_held else {"type": "object"}
            schema |= {"x-guidance": JSON_OPTIONS}
            rules.append(f"arguments_{number}: %json {json.dumps(schema)}")
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}]})

    @property
    def _is_object(self) -> bool:
        return self.body.startswith("{")

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        start = "" if self.is_marked else r"\A\s*"
        return re.compile(start + _loosely(self.opening) + r"\s*")

    def _name(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False)[1:-1]

    def _body_of(self, call: ToolCall) -> str:
        values = {NAME: self._name(call.name), ARGUMENTS: call.arguments, ID: call.id}
        return _PLACE.sub(lambda place: values[place[0]], self.body)

    def _calls_at(self, text: str, at: int, names: set[str]) -> tuple[list[ToolCall], int]:
        """The calls that follow an opening, and where their closing ends. The last may lack it."""
        joint = re.compile(rf"[\s;]*{_loosely(self.joint)}\s*")
        closing = re.compile(rf"\s*(?:{_loosely(self.closing)}|\Z)")
        calls, whole, end = [], 0, at
        while (found := self._call_at(text, at)) and found[0].name in names:
            calls.append(found[0])
            if closed := closing.match(text, found[1]):
                whole, end = len(calls), closed.end()
            if not (joined := joint.match(text, found[1])):
                break
            at = joined.end()
        return calls[:whole], end

    def _call_at(self, text: str, at: int) -> tuple[ToolCall, int] | None:
        if self._is_object:
            found = json_at(text, at)
            return (call, found[1]) if found and (call := call_in(found[0])) else None
        middle = _loosely(self.body.removeprefix(NAME).removesuffix(ARGUMENTS))
        named = re.compile(rf"([\w.-]+)\s*{middle}\s*(?={{)").match(text, at)
        found = json_at(text, named.end()) if named else None
        return (ToolCall(named[1], dumped(found[0])), found[1]) if named and found else None

    def _symbols(self, text: str, arguments: str = "") -> str:
        """As a rule's right side. llguidance matches an added token only by its id."""
        known = {ARGUMENTS: arguments, ID: f"/{ID_PATTERN}/"}
        known |= {token: f"<[{number}]>" for token, number in self.tokens.items()}
        pieces = _split_at(known, text)
        return " ".join(known.get(each) or json.dumps(each, ensure_ascii=False) for each in pieces)


def _split_at(marks: Collection[str], text: str) -> list[str]:
    """Return the text in pieces, with each of these marks as a piece of its own."""
    pattern = "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))
    return [*filter(None, re.split(f"({pattern})", text) if marks else [text])]


def _loosely(text: str) -> str:
    """A pattern for this text with any spacing."""
    pieces = _PIECE.findall(text)
    return r"\s*".join(r"[\w-]*" if piece == ID else re.escape(piece) for piece in pieces)


def _function(tool: str) -> dict[str, Any]:
    function = (json_object(tool) or {}).get("function")
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"broken tool: expected a function with a name, not {tool[:80]!r}")
    return function


def arguments_schema(tool: str) -> dict[str, Any]:
    function = _function(tool)
    schema = function.get("parameters") or _NO_ARGUMENTS
    if not isinstance(schema, dict):
        raise DataError(
            f"broken tool: the parameters of {function['name']!r} are not a JSON schema"
        )
    # JSON Schema allows unlisted keys by default, but a function does not take them.
    listed = {"additionalProperties": False} if "properties" in schema else {}
    combines = not schema.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref"})
    return ({} if combines else listed) | schema | {"type": "object"}
