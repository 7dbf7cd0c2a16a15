"""The one shape that every row takes, whichever file or request it came from."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cfr_ray.data.images import Picture
from cfr_ray.errors import DataError

MARKER = "<image>"
MAX_IMAGES = 32
_SURROGATE = re.compile("[\ud800-\udfff]")

Part = str | None
"""A piece of text, or None where the sample's next image stands."""


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    parts: tuple[Part, ...]
    learned: bool = True
    """False for an earlier reply that has zero weight, and is there only as context."""

    @classmethod
    def of(cls, role: str, parts: Iterable[Part]) -> "Turn":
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
        return cls(role, tuple(kept))

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if part is not None)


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

    @property
    def question(self) -> str:
        return self.turns[-1].text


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


def conversation(messages: Sequence[tuple[str, Sequence[Part]]], images: int) -> tuple[Turn, ...]:
    """Turn (role, parts) pairs into turns. Images with no marker join the first user turn."""
    if images > MAX_IMAGES:
        raise DataError(f"too many images: {images}, and the limit is {MAX_IMAGES}")
    markers = sum(parts.count(None) for _, parts in messages)
    if markers > images:
        raise DataError(f"more {MARKER} markers than images: {markers} against {images}")
    if not messages or messages[-1][0] != "user":
        raise DataError("no question: the prompt must end with a user's turn")
    if any(None in parts for role, parts in messages if role != "user"):
        raise DataError("misplaced image: only a user's turn can hold one")
    first = next(index for index, (role, _) in enumerate(messages) if role == "user")
    unmarked: list[Part] = [None] * (images - markers)
    turns = tuple(
        Turn.of(role, [*unmarked, *parts] if index == first else parts)
        for index, (role, parts) in enumerate(messages)
    )
    if not turns[-1].parts:
        raise DataError("no question: the user's turn is empty")
    return turns


def question_sample(text: str, images: Sequence[Picture]) -> Sample:
    """One typed question. Where it comes with images, markers may place them."""
    parts = split_markers(text) if images else [text]
    return Sample(conversation([("user", parts)], len(images)), tuple(images))
