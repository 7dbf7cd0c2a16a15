"""The answers of a domain's training rows as labels, and whether they are a closed set."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from cfr_ray.data.labels import OUT_OF_SCOPE, key_of, labels_in
from cfr_ray.data.sample import Sample

MOST_ANSWERS = 5000
_NOT_A_LABEL = re.compile(r"^[\[{<]|^[-+$€£(]?[.,]?\d|\n|\s.*\s.*\s.*[.!?]$")
_CHARACTERS, _WORDS = 80, 10
_FEWEST_ROWS, _ROWS_AN_ANSWER, _UNSEEN = 10, 3, 0.02
_COVERED, _ROWS_A_NUMBER = 0.8, 5


def is_label(answer: str) -> bool:
    """Not a sentence, a number or JSON."""
    short = len(answer) <= _CHARACTERS and len(answer.split()) <= _WORDS
    return short and not _NOT_A_LABEL.search(answer)


@dataclass(frozen=True)
class TrainingLabels:
    names: tuple[str, ...]
    """Each in its commonest spelling. None, if there are thousands."""
    labels: np.ndarray
    """For each row its answer's position in `names`, or -1."""
    converses: bool = False
    """Whether the rows teach tool calls, or earlier replies that are not among the answers."""
    several: bool = False
    """Whether an answer is a list of labels."""

    @classmethod
    def of(cls, samples: Iterable[Sample], rows: int, *, several: bool = False) -> "TrainingLabels":
        spellings: dict[str, Counter[str]] = {}
        keys, earlier, calls = list[str | None](), set[str](), False
        for sample in samples:
            calls |= bool(sample.reply) or any(t.calls and t.learned for t in sample.turns)
            if sample.reply:
                keys.append(None)
                continue
            keys.append(key := key_of(sample.answers[0]))
            spellings.setdefault(key, Counter())[sample.answers[0]] += 1
            earlier.update(
                key_of(t.text) for t in sample.turns if t.role == "assistant" and t.learned
            )
            if len(spellings) + len(earlier) > MOST_ANSWERS and not several:
                return cls((), np.full(rows, -1))
        numbers = {key: number for number, key in enumerate(sorted(spellings))}
        names = tuple(spellings[key].most_common(1)[0][0] for key in numbers)
        labels = np.array([-1 if key is None else numbers[key] for key in keys])
        return cls(names, labels, calls or not earlier <= spellings.keys(), several)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.labels[self.labels >= 0], minlength=len(self.names))

    @property
    def is_closed(self) -> bool:
        """The share of answers seen once estimates the chance of a new one (Good and Turing)."""
        rows, repeated = len(self.labels), max(_FEWEST_ROWS, _ROWS_AN_ANSWER * len(self.names))
        settled = rows >= repeated and (self.counts == 1).sum() <= _UNSEEN * rows
        return bool(settled and len(self.distinct) > 1 and self.are_labels and not self.several)

    @property
    def are_labels(self) -> bool:
        return bool(self.names) and all(map(is_label, self.names)) and not self.converses

    @property
    def distinct(self) -> tuple[str, ...]:
        """The labels that an expert may learn to give."""
        every = (labels_in(name) if self.several else [name] for name in self.names)
        spellings = {key_of(label): label for own in every for label in own}
        return tuple(label for label in spellings.values() if label != OUT_OF_SCOPE)

    def of_rows(self, positions: np.ndarray | None = None) -> list[str | None]:
        """These rows' answers, or those of all rows. A row that calls a tool has none."""
        labels = self.labels if positions is None else self.labels[positions]
        return [self.names[at] if at >= 0 else None for at in labels.tolist()]

    def beyond(self, known: Collection[str]) -> list[str]:
        """Its labels that are not among these, however they are spelled."""
        keys = {*map(key_of, known)}
        return [label for label in self.distinct if key_of(label) not in keys]

    def suits_a_head(self, known: Collection[str] = ()) -> bool:
        """Whether most answers are labels that repeat. `known` are a head's labels so far."""
        if self.converses or not (known or len(self.distinct) > 1):
            return False
        if self.several:
            return True
        keys, covered = {*map(key_of, known)}, 0
        for name, rows in zip(self.names, self.counts.tolist(), strict=True):
            is_class_number = name.isdecimal() and rows >= _ROWS_A_NUMBER
            covered += rows * (is_label(name) or is_class_number or key_of(name) in keys)
        repeats = 2 * len(self.beyond(known)) <= len(self.labels)
        return repeats and covered >= _COVERED * len(self.labels)
