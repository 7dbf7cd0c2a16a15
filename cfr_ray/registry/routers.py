"""Storing a router only for the releases that may soon be served.

A router grows with the domains, so one for every release would grow with their square.
Any other release's router is solved again from its moments when it is needed.
"""

from collections.abc import Iterable
from contextlib import suppress

from cfr_ray.errors import CfrError
from cfr_ray.registry.champions import settle
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import Registry


def drop_spare_routers(registry: Registry, former: Iterable[int]) -> None:
    """Delete the routers of these releases and of the third latest champion, unless still needed.

    A release needs its router while it has an alias, or is the one that `rollback` would serve.
    """
    champions = settle(registry)
    kept = {*registry.aliases().values(), *champions[-2:]}
    needed = _routers_of(registry, kept)
    for digest in _routers_of(registry, {*former, *champions[-3:]} - kept) - needed:
        with suppress(OSError):  # Some tracking servers allow no deleting.
            registry.artifacts.delete(digest)


def restore_router(release: Release) -> None:
    """Store a release's router again, so that no replica has to solve it."""
    if not release.stores_router:
        release.artifacts.write(release.router().dump())


def _routers_of(registry: Registry, numbers: Iterable[int]) -> set[str]:
    routers = set()
    for number in numbers:
        with suppress(CfrError):  # It has ended.
            routers.add(registry.release(number).manifest.router)
    return routers
