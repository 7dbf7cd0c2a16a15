"""Whether an answer counts as right."""

import unicodedata
from collections.abc import Sequence


def normalise(text: str) -> str:
    """Ignore letter case, runs of spaces and a closing full stop."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")


def exact_match(answer: str, references: Sequence[str]) -> bool:
    return normalise(answer) in map(normalise, references)
