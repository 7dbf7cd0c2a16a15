"""Stored weights, as the values that name them and read them on demand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

Files = dict[str, bytes]
"""An artifact's files, by name."""


@dataclass(frozen=True)
class Weights:
    """Stored weights, read only when they are needed."""

    checksum: str
    read: Callable[[], Files] = field(compare=False, repr=False)
    shared: Weights | None = None
    """For an expert: the weights that it runs on, if its release has any beside the backbone."""
    choices: tuple[str, ...] = ()
    """For an expert: the only answers that it may give, if any."""
    schema: str | None = None
    """For an expert: the JSON schema of its answers, if they have one."""


Mix = tuple[tuple[Weights, float], ...]
"""The experts that answer a row, each with its share. Empty for the plain backbone."""
