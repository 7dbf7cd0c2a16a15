"""Naming a group of requests by the words that set it apart."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from cfr_ray.data.sources import RESERVED_NAMES
from cfr_ray.feedback.inbox.cases import Case

_WORD = re.compile(r"[^\W\d_]{3,24}")
_FILLERS = ENGLISH_STOP_WORDS | {
    *("did", "does", "don", "hello", "help", "just", "know", "let", "like"),
    *("need", "question", "quick", "tell", "thanks", "want"),
}
_MOST_WORDS, _CHARACTERS_READ, _LONGEST_EXAMPLE = 3, 1000, 40


class Topics:
    """Ranks words by TF-IDF: common within a group, and rare among all the requests."""

    def __init__(self, everything: Sequence[Case]) -> None:
        self._total = len(everything)
        self._counts = Counter(word for case in everything for word in _words(case))

    def of(self, group: Sequence[Case]) -> str:
        """Return a few words, such as "boil, eggs, long"."""
        counts = Counter(word for case in group for word in _words(case))
        shared = [word for word, count in counts.items() if count > 1] or list(counts)
        shared.sort(key=lambda word: (-counts[word] * self._rarity(word), word))
        example = " ".join(group[0].request.question.split())[:_LONGEST_EXAMPLE]
        words = ", ".join(shared[:_MOST_WORDS]) or example
        if all(case.request.images for case in group):
            return f"images: {words}" if words else "images"
        return words or "no text"

    def _rarity(self, word: str) -> float:
        return math.log(1 + self._total / max(1, self._counts[word]))


def domain_name(topic: str, taken: Collection[str]) -> str:
    """Return a valid name for a new domain on this topic, which is none of those `taken`."""
    stem = "_".join(re.findall(r"\b[a-z]+\b", topic)[:2]) or "new_domain"
    name, number = stem, 1
    while name in taken or name in RESERVED_NAMES:
        number += 1
        name = f"{stem}_{number}"
    return name


def _words(case: Case) -> set[str]:
    return set(_WORD.findall(case.request.question[:_CHARACTERS_READ].lower())) - _FILLERS
