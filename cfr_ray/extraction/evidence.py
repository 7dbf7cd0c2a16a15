"""The evidence for each field of a generated answer, from its tokens' probabilities."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence

from cfr_ray.extraction.leaves import leaves, object_in, spelled
from cfr_ray.extraction.schema import invented
from cfr_ray.heads.calibration import log_odds

_SCALAR = re.compile(r'"(?:[^"\\]|\\.)*+"(\s*+:)?|[^\s"{}\[\],:]++')
"""With its group, it is a key."""
_NOT_IN_THE_INPUT = 2.0
"""What the log-odds lose for a value that should have been copied, and was not."""


def field_evidence(
    text: str, tokens: Sequence[tuple[int, float]], schema: str, source: str
) -> dict[str, float]:
    """By path, the log-odds of each leaf. Empty if the text is no whole object.

    `tokens` has the length of the text after each token, and the token's log-probability.
    A leaf has all tokens since the leaf before it, so the choice of its key counts too.
    """
    if (answer := object_in(text)) is None:
        return {}
    ends = [match.end() for match in _SCALAR.finditer(text) if not match[1]]
    paths = [spelled(path) for path, _ in leaves(answer)]
    if len(ends) != len(paths):  # A key is repeated.
        return {}
    sums = [0.0] * (len(ends) + 1)
    for end, log_chance in tokens:
        sums[bisect_left(ends, end)] += log_chance
    doubts = invented(answer, json.loads(schema), source)
    return {
        path: round(log_odds(total) - _NOT_IN_THE_INPUT * doubt, 4)
        for path, total, doubt in zip(paths, sums, doubts, strict=False)
    }
