"""Taking keys out of what is logged. No header is kept, but a caller may paste a key as text."""

import re
from collections.abc import Callable, Iterable

from cfr_ray.registry.keys import KEY_PATTERN

_UNMISTAKABLE = 8
"""A shorter key counts only as a whole word."""


def redactor(keys: Iterable[str | None]) -> Callable[[str], str]:
    """Return a function that takes these keys out of a text, and any that `keys add` made."""
    known = sorted({key.strip() for key in keys if key and key.strip()}, key=len, reverse=True)
    given = (
        re.escape(key) if len(key) >= _UNMISTAKABLE else rf"(?<!\w){re.escape(key)}(?!\w)"
        for key in known
    )
    pattern = re.compile("|".join([KEY_PATTERN, *given]))
    return lambda text: pattern.sub("[key]", text)
