"""An agent's releases over time: listing, promoting, undoing and deleting them."""

from datetime import UTC, datetime
from typing import Any

from cfr_ray.errors import DiskFullError, EndedError, InputError
from cfr_ray.registry.champions import end_wait, move, remember, settle
from cfr_ray.registry.damage import require_whole
from cfr_ray.registry.deleting import end_release, make_room, sweep
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.outcomes import DISCARDED, NOT_PROMOTED, PROMOTED, outcome_of, says_unserved
from cfr_ray.registry.review import WAITING
from cfr_ray.registry.routers import restore_router
from cfr_ray.registry.store import CHALLENGER, CHAMPION, ENDED_TAG, Registry, versions
from cfr_ray.results import Collected, ReleaseSummary


def live_releases(registry: Registry) -> list[Release]:
    return [
        Release(int(version.version), registry.manifest(version), registry.artifacts)
        for version in versions(registry)
        if ENDED_TAG not in version.tags
    ]


def summaries(registry: Registry) -> list[ReleaseSummary]:
    aliases = registry.aliases()
    return [summary_of(version, aliases) for version in versions(registry)]


def summary_of(version: Any, aliases: dict[str, int]) -> ReleaseSummary:
    return ReleaseSummary(
        release=int(version.version),
        created=datetime.fromtimestamp(version.creation_timestamp // 1000, UTC),
        change=version.tags.get("change"),
        review=_review(version, aliases),
        aliases=sorted(alias for alias, n in aliases.items() if n == int(version.version)),
        ended=version.tags.get(ENDED_TAG),
    )


def _review(version: Any, aliases: dict[str, int]) -> str | None:
    """Return a version's review, with the outcome that the aliases show. Its tag may be behind."""
    review, number = version.tags.get("review"), int(version.version)
    outcome = tagged = outcome_of(version)
    if says_unserved(version) and aliases.get(CHAMPION) == number:
        outcome = PROMOTED
    elif tagged == WAITING and aliases.get(CHALLENGER) != number:
        outcome = NOT_PROMOTED
    return str(review).replace(tagged, outcome, 1) if review else None


def promote(registry: Registry, reference: int | str) -> Release:
    """Move `champion`, as MLflow's own pages do. A newer challenger goes on waiting."""
    release = registry.release(reference)
    require_whole(release)
    restore_router(release)
    is_newest = release.number >= registry.number(CHALLENGER)
    move(registry, release.number, (CHAMPION, CHALLENGER) if is_newest else (CHAMPION,))
    return release


def rollback(registry: Registry) -> Release:
    """Discard a waiting challenger or, if there is none, go back to the previous champion."""
    champions = settle(registry)
    if not champions:
        raise InputError("There is no champion to go back to.")
    champion = registry.release(champions[-1])
    if (waiting := registry.number(CHALLENGER)) != champion.number:
        remember(registry, [number for number in champions if number != waiting])
        registry.point(CHALLENGER, champion.number)
        end_wait(registry, waiting, DISCARDED)
        settle(registry)
        return champion
    previous = _previous(registry, champions)
    require_whole(previous)
    registry.require_manage()  # To delete an alias.
    restore_router(previous)
    # Only the third write changes what readers see: with no challenger, they take the champion.
    remember(registry, champions[:-1])
    registry.point(CHALLENGER, None)
    registry.point(CHAMPION, previous.number)
    registry.point(CHALLENGER, previous.number)
    settle(registry)
    return previous


def _previous(registry: Registry, champions: list[int]) -> Release:
    *earlier, present = champions
    if not earlier:
        raise InputError(
            f"Release {present} is the earliest champion on record, so there is none before it. "
            f"To list those that you can promote, run: {registry.command('releases')}"
        )
    try:
        return registry.release(earlier[-1])
    except EndedError as error:
        live = [n for n in earlier if ENDED_TAG not in registry.version(n).tags]
        advice = f" To go further back: {registry.command('promote', live[-1])}" if live else ""
        raise InputError(
            f"Cannot go back from release {present} to the previous champion. {error}{advice}"
        ) from None


def collect(registry: Registry, keep: int) -> Collected:
    """End all releases but the newest and those with an alias."""
    registry.require_manage()
    live = [int(v.version) for v in versions(registry) if ENDED_TAG not in v.tags]
    kept = {*live[max(0, len(live) - keep) :], *registry.aliases().values()}
    ended = [number for number in live if number not in kept]
    artifacts = len(registry.artifacts.checksums())

    def end_and_sweep() -> list[str]:
        settle(registry)
        for number in ended:
            end_release(registry, number, "gc deleted it.")
        return sweep(registry)

    try:
        unreached = end_and_sweep()
    except DiskFullError:  # SQLite needs room for its journal, so the files have to go first.
        make_room(registry, kept)
        unreached = end_and_sweep()
    deleted = artifacts - len(registry.artifacts.checksums())
    return Collected(ended=ended, artifacts_deleted=deleted, not_reached=unreached)
