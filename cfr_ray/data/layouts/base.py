"""What a layout is."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from cfr_ray.data.fields.columns import is_last_resort
from cfr_ray.data.fields.row import Row
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Part, ToolCall


@dataclass
class Message:
    role: str
    parts: list[Part]
    images: list[Picture] = field(default_factory=list)
    """Those that it holds itself. Its other markers stand for images under the row's keys."""
    learned: bool = True
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""
    speaker: str = ""
    """For the role `tool`: its name in the file, unless it came as a part of another turn."""

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if part).strip()

    def extend(self, more: "Message") -> None:
        self.parts += more.parts
        self.images += more.images


@dataclass
class Dialogue:
    messages: list[Message]
    """With the last reply, unless that is under the answer's key."""
    is_conversation: bool = True
    lacks_question: bool = False


InnerRows = list[dict[str, Any]]
"""The fields of the rows that a row holds."""


class Layout(Protocol):
    def __call__(self, row: Row) -> Dialogue | InnerRows | None:
        """Take the keys that make the row's turns. For another layout's row, take none.

        Images under their own keys, context, options, a system prompt, an answer and a split are
        read in the same way for all layouts.
        """


def has_question(row: Row) -> bool:
    """Whether a key or a setting gives the question as plain text."""
    keys = row.keys("question")
    is_sure = "question" in row.columns.mapped or not all(map(is_last_resort, keys))
    return bool((keys and is_sure) or row.settings.template)
