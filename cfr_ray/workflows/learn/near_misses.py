"""Refusing a correction whose answer is probably a known label, mistyped."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches

from cfr_ray.data.labels import labels_in
from cfr_ray.errors import DataError
from cfr_ray.workflows.learn.checks import CheckedDomain

_SIMILAR = 0.8
_MOST_SLIPS = 2
"""Among more rows than corrections have, a label that is more frequent than this is meant."""
_LISTED = 10


def refuse_near_misses(domain: CheckedDomain, known: Sequence[str]) -> None:
    """`known` are the labels that the domain gives now."""
    new = {*domain.answers.beyond(known)} if known else set()
    counts, places = Counter[str](), dict[str, str]()
    for sample in domain.train if new else ():
        for label in labels_in(sample.answers[0]) if domain.answers.several else sample.answers[:1]:
            counts[label] += 1
            places.setdefault(label, sample.place)
    problems = [
        f"{place}: {domain.name} has no answer {label!r}. Did you mean {likely!r}?"
        for label, place in places.items()
        if label in new and (domain.corrects or counts[label] <= _MOST_SLIPS)
        if (likely := likely_label(label, known))
    ]
    if problems:
        advice = "Fix the rows, or pass --new-answers if they are meant to add answers."
        raise DataError("\n".join([*problems[:_LISTED], advice]))


def likely_label(label: str, known: Sequence[str]) -> str | None:
    """The known label that this one is nearly spelled as, if any."""
    spelled, by_spelling = _letters(label), {_letters(each): each for each in known}
    swapped = [each for each in by_spelling if each and sorted(each) == sorted(spelled)]
    close = get_close_matches(spelled, by_spelling, 1, _SIMILAR) or swapped
    if not (spelled and close) or len(label) == 1:
        return None
    # "size 10" beside "size 11" is another label.
    differs_in_number = (
        spelled != close[0] and len({re.sub(r"\d", "", each) for each in (spelled, close[0])}) == 1
    )
    return None if differs_in_number else by_spelling[close[0]]


def _letters(label: str) -> str:
    return re.sub(r"[\W_]", "", label.casefold())
