"""What the columns hold, over all rows of a file that lack a question or an answer."""

from dataclasses import dataclass, field
from typing import Any

from cfr_ray.data.fields.values import truth

_MOST_COLUMNS, _EXAMPLES = 500, 3


@dataclass
class Column:
    filled: int = 0
    """How many rows have a value in it. The next four count rows too."""
    texts: int = 0
    sentences: int = 0
    questions: int = 0
    flags: int = 0
    """Values such as 0, 1, true and false."""
    examples: list[str] = field(default_factory=list)
    """Its first distinct values."""

    @classmethod
    def of(cls, value: Any) -> "Column":
        text = value[:500].strip() if isinstance(value, str) else ""
        asks = "?" in text or "\uff1f" in text
        is_sentence = asks or text.count(" ") > 1 or (len(text) > 8 and not text.isascii())
        return cls(1, bool(text), is_sentence, asks, truth(value) is not None, [example(value)])

    def add(self, later: "Column") -> None:
        self.filled += later.filled
        self.texts += later.texts
        self.sentences += later.sentences
        self.questions += later.questions
        self.flags += later.flags
        self.examples = list(dict.fromkeys(self.examples + later.examples))[:_EXAMPLES]


@dataclass
class Survey:
    rows: int = 0
    lacking: set[str] = field(default_factory=set)
    """The roles that no column plays: `question`, `answer` or both."""
    beside: set[str] = field(default_factory=set)
    """What some row does have: `image`, `options`, `caption`, or `no label` among its flags."""
    columns: dict[str, Column] = field(default_factory=dict)
    """Those that could play a lacking role."""

    def add(self, later: "Survey") -> None:
        self.rows += later.rows
        self.lacking |= later.lacking
        self.beside |= later.beside
        for key, column in later.columns.items():
            if key in self.columns or len(self.columns) < _MOST_COLUMNS:
                self.columns.setdefault(key, Column()).add(column)


def example(value: Any) -> str:
    """A value as a message shows it."""
    text = str(value).strip()
    return repr(text if len(text) <= 40 else f"{text[:39]}…")
