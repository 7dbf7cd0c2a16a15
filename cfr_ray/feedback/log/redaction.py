"""Taking keys out of what is logged. No header is kept, but a caller may paste a key as text."""

import re
from collections.abc import Callable, Iterable

_UNMISTAKABLE = 8
"""A shorter key counts only as a whole word."""


def redactor(keys: Iterable[str | None]) -> Callable[[str], str]:
    known = sorted({key.strip() for key in keys if key and key.strip()}, key=len, reverse=True)
    if not known:
        return str
    pattern = re.compile(
        "|".join(
            re.escape(key) if len(key) >= _UNMISTAKABLE else rf"(?<!\w){re.escape(key)}(?!\w)"
            for key in known
        )
    )
    return lambda text: pattern.sub("[key]", text)
