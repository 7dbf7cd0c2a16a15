"""An account of how rows were read, which adds up over chunks and files."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cfr_ray.data.fields.column_survey import Survey

_MOST_KEYS = 500
_ORDER = ("question", "answer", "image", "context", "options", "system", "split")


@dataclass
class Usage:
    used: dict[str, dict[str, None]] = field(default_factory=dict)
    """For each role, the keys that played it."""
    unused: dict[str, bool] = field(default_factory=dict)
    """The keys that some row left out, and whether any such row had a value there."""
    notes: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By topic, the first place and the text of a warning."""
    marked: Counter[str] = field(default_factory=Counter)
    """How many rows a column assigns to each split."""
    option_numbers: set[str] = field(default_factory=set)
    """How numbers that answer rows with options were read. See `options.py`."""
    looked_up: set[str] = field(default_factory=set)
    """The keys of which a value was looked for on disk."""
    split_flags: set[str] = field(default_factory=set)
    """The keys, such as `is_valid`, that were guessed to flag a split."""
    list_answers: set[str] = field(default_factory=set)
    """How answers that are lists were read: as `empty`, or as `accepted` answers."""
    survey: Survey = field(default_factory=Survey)
    """Of the rows that lack a question or an answer."""
    one_hot: bool = False
    """Whether columns of zeros and ones were guessed to be the labels of some row."""

    def leave_out(self, key: str, *, has_value: bool) -> None:
        if key in self.unused or len(self.unused) < _MOST_KEYS:
            self.unused[key] = has_value or self.unused.get(key, False)

    def note(self, topic: str, place: str, text: str) -> None:
        if len(self.notes) < _MOST_KEYS:
            self.notes.setdefault(topic, (place, text))

    def add(self, later: "Usage") -> None:
        for role, keys in later.used.items():
            self.used.setdefault(role, {}).update(keys)
        for key, has_value in later.unused.items():
            self.leave_out(key, has_value=has_value)
        for topic, note in later.notes.items():
            self.note(topic, *note)
        self.marked += later.marked
        self.option_numbers |= later.option_numbers
        self.split_flags |= later.split_flags
        self.list_answers |= later.list_answers

    @property
    def read_as(self) -> dict[str, str]:
        roles = dict.fromkeys([*_ORDER, *self.used])
        return {role: ", ".join(self.used[role]) for role in roles if role in self.used}

    @property
    def ignored(self) -> list[str]:
        used = {key for keys in self.used.values() for key in keys}
        return [key for key, has_value in self.unused.items() if has_value or key not in used]

    @property
    def summary(self) -> str:
        return describe(self.read_as, self.ignored)

    @property
    def warnings(self) -> list[str]:
        return [f"{place}: {text}." for place, text in self.notes.values()]


def describe(read_as: Mapping[str, str], ignored: Sequence[str]) -> str:
    text = "; ".join(f"{role} from {keys}" for role, keys in read_as.items())
    return f"{text}. Ignored: {', '.join(ignored) or 'nothing'}."
