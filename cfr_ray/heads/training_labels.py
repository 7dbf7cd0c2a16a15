"""The answers of a domain's training rows as labels, and whether they are a closed set."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from cfr_ray.data.sample import Sample
from cfr_ray.routing.moments import FEWEST_ROWS_A_SUM

_MOST = 5000
_NOT_A_LABEL = re.compile(r"^[\[{<]|^[-+$€£(]?[.,]?\d|\n|\s.*\s.*\s.*[.!?]$")
_CHARACTERS, _WORDS = 80, 10
_FEWEST_ROWS, _ROWS_AN_ANSWER, _UNSEEN = 10, 3, 0.02
_COVERED = 0.8


def key_of(answer: str) -> str:
    """`Yes` and `yes` are one answer, and `A` and `a` are two."""
    return answer.casefold() if len(answer) > 1 else answer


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

    @classmethod
    def of(cls, samples: Iterable[Sample], rows: int) -> "TrainingLabels":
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
            if len(spellings) + len(earlier) > _MOST:
                return cls((), np.full(rows, -1))
        numbers = {key: number for number, key in enumerate(sorted(spellings))}
        names = tuple(spellings[key].most_common(1)[0][0] for key in numbers)
        labels = np.array([-1 if key is None else numbers[key] for key in keys])
        return cls(names, labels, calls or not earlier <= spellings.keys())

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.labels[self.labels >= 0], minlength=len(self.names))

    @property
    def is_closed(self) -> bool:
        """The share of answers seen once estimates the chance of a new one (Good and Turing)."""
        rows, repeated = len(self.labels), max(_FEWEST_ROWS, _ROWS_AN_ANSWER * len(self.names))
        settled = rows >= repeated and (self.counts == 1).sum() <= _UNSEEN * rows
        return bool(settled and len(self.names) > 1 and self.are_labels)

    @property
    def are_labels(self) -> bool:
        return bool(self.names) and all(map(is_label, self.names)) and not self.converses

    def beyond(self, known: Collection[str]) -> list[str]:
        """Its answers that are not among these, however they are spelled."""
        keys = {*map(key_of, known)}
        return [name for name in self.names if key_of(name) not in keys]

    def with_sums(self, known: Collection[str] = ()) -> list[int]:
        """The answers that a head can give: those with enough rows, or that it has already."""
        keys = {*map(key_of, known)}
        pairs = enumerate(zip(self.names, self.counts, strict=True))
        return [n for n, (name, rows) in pairs if rows >= FEWEST_ROWS_A_SUM or key_of(name) in keys]

    def suits_a_head(self, known: Collection[str] = ()) -> bool:
        common = self.with_sums(known)
        labels = [number for number in common if is_label(self.names[number])]
        covered = self.counts[labels].sum() >= _COVERED * len(self.labels)
        return bool(covered and (known or len(common) > 1) and not self.converses)
