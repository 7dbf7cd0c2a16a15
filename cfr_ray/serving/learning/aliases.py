"""Promoting and rolling back the release that a page shows, and no other."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cfr_ray.registry import history
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import CHALLENGER, CHAMPION, Registry
from cfr_ray.serving.protocol import ApiError


@dataclass(frozen=True)
class Aliases:
    champion: int | None
    challenger: int | None

    @classmethod
    def of(cls, registry: Registry) -> "Aliases":
        aliases = registry.aliases()
        return cls(aliases.get(CHAMPION), aliases.get(CHALLENGER))

    def can_promote(self, release: Release) -> bool:
        """Return whether it waits, or was rolled back and nothing has been learned since."""
        is_next = self.challenger in (release.number, release.manifest.parent)
        return is_next and release.number != self.champion

    def can_roll_back(self, release: Release) -> bool:
        """A rollback undoes the challenger, which is the champion too if no release waits."""
        return release.number == self.challenger and self.champion is not None


def promote(registry: Registry, number: int, shown: Aliases) -> None:
    with _unmoved(registry, shown):
        if not shown.can_promote(registry.release(number)):
            message = f"Release {number} is live already, or a later one has taken its place."
            raise ApiError(409, "not_the_newest", message)
        history.promote(registry, number)


def roll_back(registry: Registry, number: int, shown: Aliases) -> None:
    with _unmoved(registry, shown):
        if not shown.can_roll_back(registry.release(number)):
            message = f"Release {number} is not the newest, so it cannot be rolled back."
            raise ApiError(409, "not_the_newest", message)
        history.rollback(registry)


def also_waiting(registry: Registry, release: Release, champion: int | None) -> list[str]:
    """Return the changes that `release` builds on and the champion lacks, the oldest first."""
    changes, parent = [], release.manifest.parent
    while parent and parent > (champion or 0):
        version = registry.version(parent)
        manifest = registry.manifest(version)
        changes.append(f"release {parent} ({manifest.change})")
        parent = manifest.parent
    return changes[::-1]


@contextmanager
def _unmoved(registry: Registry, shown: Aliases) -> Iterator[None]:
    """Hold the agent's lock. Raises ApiError if an alias has moved since the page read it."""
    with registry.lock():
        if (now := Aliases.of(registry)) != shown:
            message = (
                f"Nothing was done, because the agent has changed: release {now.champion} is now "
                f"the champion, and release {now.challenger} the newest."
            )
            raise ApiError(409, "agent_changed", message)
        yield
