"""Settings in messages, spelled so that they can be pasted into a shell."""

import re
import shlex
from collections.abc import Iterable, Sized
from itertools import islice


def setting(key: str, *values: object) -> str:
    """For a `data.*` key. Put words after it, or the sentence's full stop would be pasted too."""
    return "--set " + shlex.quote(f"data.{key}={','.join(map(str, values))}")


def for_domain(message: str, name: str, domains: Sized) -> str:
    """In a command with several domains, a plain `data.*` setting would apply to all of them."""
    if len(domains) == 1:
        return message
    return re.sub(r"(--set '?)(?=data\.)", rf"\1domains.{name}.", message)


def quoted(keys: Iterable[object]) -> str:
    return ", ".join(repr(str(key)[:60]) for key in islice(keys, 20))
