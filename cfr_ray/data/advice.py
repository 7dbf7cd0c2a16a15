"""Settings in messages, spelled so that they can be pasted into a shell."""

import re
import shlex
from collections.abc import Iterable, Sized
from itertools import islice

from cfr_ray.data.problems import ColumnError


def setting(key: str, *values: object) -> str:
    """For a `data.*` key. Put words after it, or the sentence's full stop would be pasted too."""
    return "--set " + shlex.quote(f"data.{key}={','.join(map(str, values))}")


def for_domain(message: str, name: str, domains: Sized) -> str:
    """In a command with several domains, a plain `data.*` setting would apply to all of them."""
    if len(domains) == 1:
        return message
    return re.sub(r"(--set '?)(?=data\.)", rf"\1domains.{name}.", message)


def not_questions_and_answers(kind: str, evidence: str) -> ColumnError:
    """The refusal of a detection or a segmentation set."""
    return ColumnError(
        f"{kind} set: {evidence}, and only answers in text are learned. Write rows with an "
        "image, a question and an answer, which may give boxes as JSON"
    )


def quoted(keys: Iterable[object]) -> str:
    return ", ".join(repr(str(key)[:60]) for key in islice(keys, 20))
