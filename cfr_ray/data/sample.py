"""The one shape that every row takes, whichever file or request it came from."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from cfr_ray.data.images import Picture
from cfr_ray.errors import DataError

MARKER = "<image>"
MAX_IMAGES = 32
_SURROGATE = re.compile("[\ud800-\udfff]")

Part = str | None
"""A piece of text, or None where the sample's next image stands."""
MODEL_LABELLED = "model_labelled"
"""The key of a row whose answer a model gave. Its value is true."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object, as text."""
    id: str = ""


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    parts: tuple[Part, ...]
    learned: bool = True
    """False for an earlier reply that has zero weight, and is there only as context."""
    calls: tuple[ToolCall, ...] = ()
    """The tools that an assistant's turn calls, after its text."""
    call_id: str = ""
    """For the role `tool`: the call whose result this is."""

    @classmethod
    def of(
        cls, role: str, parts: Iterable[Part], calls: Iterable[ToolCall] = (), call_id: str = ""
    ) -> "Turn":
        """Build a turn in normal form, so that equal questions make equal prompts.

        Images go before a lone text. Text that is interleaved with images keeps its order.
        """
        kept: list[Part] = []
        for part in parts:
            if part is None:
                kept.append(None)
            elif text := part.strip():
                check_text(text)
                if kept and kept[-1] is not None:
                    kept[-1] = f"{kept[-1]}\n{text}"
                else:
                    kept.append(text)
        if len(kept) - kept.count(None) == 1:
            kept.sort(key=lambda part: part is not None)
        return cls(role, tuple(kept), calls=tuple(calls), call_id=call_id)

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if part is not None)

    @property
    def is_tool_use(self) -> bool:
        return bool(self.calls) or self.role == "tool"


@dataclass(frozen=True, slots=True)
class Sample:
    turns: tuple[Turn, ...]
    """The prompt: everything before the answer."""
    images: tuple[Picture, ...] = ()
    answers: tuple[str, ...] = ()
    """The accepted answers. Training uses the first."""
    id: str | int = 0
    place: str = ""
    """Where the row stands, for messages: `train.json row 17`."""
    tools: tuple[str, ...] = ()
    """Each is the JSON text of `{"type": "function", "function": {"name": …}}`."""
    raw: bool = False
    """Whether the one turn's text is the whole prompt, with no chat template."""
    reply: Turn | None = None
    """The turn to learn, where it calls tools. The first answer then spells it as text."""
    cache_salt: str = ""
    """A server shares cached prefixes and images only between samples with the same salt."""
    model_labelled: bool = False
    """Whether a model gave the answer, and not a person."""

    @property
    def question(self) -> str:
        """The last user turn, which tools' calls and results may follow."""
        return next((turn.text for turn in reversed(self.turns) if turn.role == "user"), "")

    @property
    def text(self) -> str:
        """Of all turns."""
        return "\n".join(turn.text for turn in self.turns)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools or self.reply or any(turn.is_tool_use for turn in self.turns))


def with_images(sample: Sample, replacements: Sequence[Sequence[Picture]]) -> Sample:
    """The sample with each of its images replaced by these, such as a document by its pages."""
    images, counts = tuple(chain.from_iterable(replacements)), map(len, replacements)
    if len(images) > MAX_IMAGES:
        raise DataError(f"too many images: {len(images)} pages, and the limit is {MAX_IMAGES}")

    def widened(turn: Turn) -> Turn:
        parts = ([None] * next(counts) if part is None else [part] for part in turn.parts)
        return replace(turn, parts=tuple(chain.from_iterable(parts)))

    return replace(sample, turns=tuple(map(widened, sample.turns)), images=images)


def check_text(text: str) -> None:
    """JSON can spell half of a character, which no tokeniser or file takes."""
    if not text.isascii() and _SURROGATE.search(text):
        raise DataError("broken text: it holds half of a Unicode pair")


def split_markers(text: str) -> list[Part]:
    """Cut text at its `<image>` markers."""
    parts: list[Part] = []
    for piece in text.split(MARKER):
        parts += [piece, None]
    return parts[:-1]


Spoken = tuple[str, Sequence[Part]] | tuple[str, Sequence[Part], Sequence[ToolCall], str]
"""A role and its parts and, for tool use, `Turn.calls` and `Turn.call_id`."""


def conversation(messages: Sequence[Spoken], images: int) -> tuple[Turn, ...]:
    """Turn messages into turns. Images with no marker join the first user turn."""
    if images > MAX_IMAGES:
        raise DataError(f"too many images: {images}, and the limit is {MAX_IMAGES}")
    markers = sum(message[1].count(None) for message in messages)
    if markers > images:
        raise DataError(f"more {MARKER} markers than images: {markers} against {images}")
    asked = [index for index, message in enumerate(messages) if message[0] == "user"]
    if not asked or messages[-1][0] not in ("user", "tool"):
        raise DataError(
            "no question: the prompt must end with a user's turn, or with a tool's result after one"
        )
    if any(None in message[1] for message in messages if message[0] != "user"):
        raise DataError("misplaced image: only a user's turn can hold one")
    turns = []
    for index, message in enumerate(messages):
        unmarked: list[Part] = [None] * (images - markers) if index == asked[0] else []
        calls, call_id = message[2:] if len(message) == 4 else ((), "")
        if calls and message[0] != "assistant":
            raise DataError("misplaced tool call: only an assistant's turn can hold one")
        turns.append(Turn.of(message[0], [*unmarked, *message[1]], calls, call_id))
    if not turns[asked[-1]].parts:
        raise DataError("no question: the user's turn is empty")
    return tuple(turns)


def question_sample(text: str, images: Sequence[Picture]) -> Sample:
    """One typed question. Where it comes with images, markers may place them."""
    parts = split_markers(text) if images else [text]
    return Sample(conversation([("user", parts)], len(images)), tuple(images))
