"""How answers are spelled where they are labels."""

from collections.abc import Iterable

OUT_OF_SCOPE = "(out of scope)"
"""The answer of a row that should be refused. `data.none` names the data's own word for it."""
SEPARATOR = ", "
"""Between the labels of an answer that has several."""


def key_of(answer: str) -> str:
    """`Yes` and `yes` are one answer, and `A` and `a` are two."""
    return answer.casefold() if len(answer) > 1 else answer


def joined_labels(labels: Iterable[str]) -> str:
    spellings: dict[str, str] = {}
    for label in labels:
        spellings.setdefault(key_of(label), label)
    return SEPARATOR.join(spellings.values())


def labels_in(answer: str) -> list[str]:
    return answer.split(SEPARATOR)
