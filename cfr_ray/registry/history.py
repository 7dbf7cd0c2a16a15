"""An agent's releases over time: listing, promoting, undoing and deleting them."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from cfr_ray.errors import InputError, NotFoundError
from cfr_ray.registry.damage import require_whole
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.review import WAITING
from cfr_ray.registry.store import (
    CHALLENGER,
    CHAMPION,
    ENDED_TAG,
    MANIFEST_TAG,
    PURGED,
    Registry,
    pages,
)
from cfr_ray.registry.tracking import runs_tagged
from cfr_ray.results import Collected, ReleaseSummary


def versions(registry: Registry) -> list[Any]:
    """MLflow's model versions, oldest first."""
    with registry.mlflow() as client:
        found = pages(client.search_model_versions, f"name = '{registry.agent}'")
        return sorted((v for v in found if MANIFEST_TAG in v.tags), key=lambda v: int(v.version))


def live_releases(registry: Registry) -> list[Release]:
    return [registry.release(v.version) for v in versions(registry) if ENDED_TAG not in v.tags]


def summaries(registry: Registry) -> list[ReleaseSummary]:
    aliases = registry.aliases()
    return [
        ReleaseSummary(
            release=int(version.version),
            created=datetime.fromtimestamp(version.creation_timestamp // 1000, UTC),
            change=version.tags.get("change"),
            review=_review(version, aliases),
            aliases=sorted(alias for alias, n in aliases.items() if n == int(version.version)),
            ended=version.tags.get(ENDED_TAG),
        )
        for version in versions(registry)
    ]


def _review(version: Any, aliases: dict[str, int]) -> str | None:
    """A tag says "Waiting" until we change it, but an alias can also move in MLflow's pages."""
    review, number = version.tags.get("review"), int(version.version)
    if not (review or "").startswith(WAITING):
        return str(review) if review else None
    if aliases.get(CHAMPION) == number:
        return str(review.replace(WAITING, "Promoted", 1))
    if aliases.get(CHALLENGER) != number:
        return str(review.replace(WAITING, "Not promoted", 1))
    return str(review)


def end_wait(registry: Registry, number: int, outcome: str) -> None:
    """Say in MLflow what became of a release that was waiting for a promotion."""
    with registry.mlflow() as client:
        version = client.get_model_version(registry.agent, str(number))
        if (review := version.tags.get("review", "")).startswith(WAITING):
            tag = review.replace(WAITING, outcome, 1)
            client.set_model_version_tag(registry.agent, str(number), "review", tag)
            description = version.description.replace(f"\n{WAITING}", f"\n{outcome}", 1)
            client.update_model_version(registry.agent, str(number), description)


def promote(registry: Registry, reference: int | str) -> Release:
    """Move `champion` alone, as MLflow's own pages do."""
    release = registry.release(reference)
    require_whole(release)
    registry.point(CHAMPION, release.number)
    end_wait(registry, release.number, "Promoted")
    return release


def rollback(registry: Registry) -> Release:
    champion = registry.find(CHAMPION)
    if champion is None:
        raise InputError("There is no champion to go back to.")
    if (waiting := registry.number(CHALLENGER)) != champion.number:
        registry.point(CHALLENGER, champion.number)
        end_wait(registry, waiting, "Discarded")
        return champion
    if champion.manifest.parent is None:
        raise InputError(f"Release {champion.number} is the first, so there is none before it.")
    try:
        earlier = registry.release(champion.manifest.parent)
    except NotFoundError as error:
        raise InputError(f"Cannot go back from release {champion.number}. {error}") from None
    require_whole(earlier)
    # In this order, a crash leaves a waiting challenger, which a second rollback discards.
    registry.point(CHAMPION, earlier.number)
    registry.point(CHALLENGER, earlier.number)
    return earlier


def collect(registry: Registry, keep: int) -> Collected:
    """End all releases but the newest and those with an alias."""
    live = [int(v.version) for v in versions(registry) if ENDED_TAG not in v.tags]
    kept = {*live[max(0, len(live) - keep) :], *registry.aliases().values()}
    ended = [number for number in live if number not in kept]
    for number in ended:
        end_release(registry, number, "gc deleted it.")
    deleted, unreached = sweep(registry)
    return Collected(ended=ended, artifacts_deleted=deleted, not_reached=unreached)


def end_release(registry: Registry, number: int, why: str) -> None:
    """The version stays, empty, so that its number is never given out again."""
    with registry.mlflow() as client:
        for alias in [alias for alias, n in registry.aliases().items() if n == number]:
            registry.point(alias, None)
        client.set_model_version_tag(registry.agent, str(number), ENDED_TAG, why)


def was_purged(registry: Registry, name: str) -> bool:
    return any(v.tags.get(ENDED_TAG) == name + PURGED for v in versions(registry))


def mark_purged(registry: Registry, name: str) -> None:
    """Mark the releases that had already ended, since a server may have the domain from one."""
    for version in versions(registry):
        if not version.tags.get(ENDED_TAG, PURGED).endswith(PURGED):
            end_release(registry, int(version.version), name + PURGED)


def sweep(registry: Registry, other_runs: Sequence[str] = ()) -> tuple[int, list[str]]:
    """Delete what no live release needs. Return the count of artifacts, and what stayed."""
    needed, kept_runs, unreached = set(), set(), []
    with registry.mlflow() as client:
        for version in versions(registry):
            if ENDED_TAG not in version.tags:
                manifest = registry.release(version.version).manifest
                needed |= {version.tags[MANIFEST_TAG], *manifest.checksums()}
                kept_runs.add(version.run_id)
            elif stale := set(version.tags) - {ENDED_TAG, MANIFEST_TAG}:
                ended = f"Ended: {version.tags[ENDED_TAG]}"
                client.update_model_version(registry.agent, version.version, ended)
                for tag in stale:
                    client.delete_model_version_tag(registry.agent, version.version, tag)
        spare = [digest for digest in registry.artifacts.checksums() if digest not in needed]
    found = (run.info.run_id for run in runs_tagged(registry, "cfr.run", "release"))
    runs = [*(run for run in found if run not in kept_runs), *other_runs]
    for path in [*(f"{registry.artifacts.folder}/{digest}" for digest in spare), *runs]:
        try:
            registry.shelf.delete(path)
        except OSError as error:
            unreached.append(f"Artifact {path} ({error}).")
    if not registry.delete_runs(runs):
        unreached.append("Its runs are in the server's bin until `mlflow gc` is run there.")
    return len(spare), unreached
