"""When each domain was last forgotten, so that a server does not learn it again from its log."""

import hashlib
import time
from collections.abc import Iterable

from cfr_ray.registry.store import Registry


def note_forgetting(registry: Registry, names: Iterable[str]) -> None:
    for name in names:
        registry.set_tag(_tag(name), repr(time.time()))


def forgotten_at(registry: Registry, name: str) -> float:
    """Return the time at which a domain was last forgotten or purged, or 0."""
    return float(registry.tag(_tag(name)) or 0)


def _tag(name: str) -> str:
    """It has a hash of the name, since a purge leaves no name behind."""
    return f"cfr.forgotten.{hashlib.sha256(name.encode()).hexdigest()[:24]}"
