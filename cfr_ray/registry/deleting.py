"""Ending releases, and deleting the artifacts, runs and tags that no live release needs."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

from cfr_ray.errors import StorageError
from cfr_ray.registry.manifest import Manifest
from cfr_ray.registry.store import ENDED_TAG, MANIFEST_TAG, PURGED, Registry, versions
from cfr_ray.registry.tracking import copy_training, release_runs, training_runs

_HELD_TAG = "cfr.held"
"""The domains of an ended release, for a later purge. One without this tag may have held any."""
_KEPT_TAGS = (ENDED_TAG, MANIFEST_TAG, _HELD_TAG)


def end_release(registry: Registry, number: int, why: str, purged: str | None = None) -> None:
    """Mark a release as ended. The version stays, so that its number is never given out again."""
    version = registry.version(number)
    held = _held(version)
    if ENDED_TAG not in version.tags:
        for alias in [alias for alias, n in registry.stored_aliases().items() if n == number]:
            registry.point(alias, None)
        with suppress(StorageError):  # A damaged release may have held anything.
            held = sorted(names_in(registry.manifest(version)))
    with registry.mlflow() as client:
        client.set_model_version_tag(registry.agent, str(number), ENDED_TAG, why)
        client.update_model_version(registry.agent, str(number), f"Ended: {why}")
        if held is not None:
            others = json.dumps([name for name in held if name != purged])
            client.set_model_version_tag(registry.agent, str(number), _HELD_TAG, others)


def names_in(manifest: Manifest) -> set[str]:
    """Return a release's domains, and those that were merged into them."""
    return {name for domain in manifest.domains for name in (domain.name, *domain.parts)}


def ended_holders(registry: Registry, name: str) -> dict[int, bool]:
    """Return the ended releases that may have held a domain, and for each whether that is sure."""
    found = {}
    for version in versions(registry):
        if why := version.tags.get(ENDED_TAG):
            held = _held(version)
            sure = why == name + PURGED or name in (held or ())
            if sure or held is None:
                found[int(version.version)] = sure
    return found


def sweep(registry: Registry, other_runs: Sequence[str] = ()) -> list[str]:
    """Delete what no live release needs, and return what could not be deleted."""
    every = versions(registry)
    live = [version for version in every if ENDED_TAG not in version.tags]
    ended = [version for version in every if ENDED_TAG in version.tags]
    unreached = _delete_artifacts(registry, _needed(registry, live))
    registry.delete_version_tags(
        {v.version: [tag for tag in v.tags if tag not in _KEPT_TAGS] for v in ended}
    )
    with registry.mlflow() as client:
        for version in ended:
            if version.description != (description := f"Ended: {version.tags[ENDED_TAG]}"):
                client.update_model_version(registry.agent, version.version, description)
    runs = [*_spare_runs(registry, live, ended), *other_runs]
    unreached += _delete(registry, runs)
    return unreached + registry.delete_runs(runs)


def make_room(registry: Registry, kept: Collection[int]) -> None:
    """Delete the files that only other releases than these need, without a write to the database.

    Their manifests stay, so that the releases can still be ended afterwards.
    """
    live = [version for version in versions(registry) if ENDED_TAG not in version.tags]
    needed = _needed(registry, [version for version in live if int(version.version) in kept])
    _delete_artifacts(registry, needed | {version.tags[MANIFEST_TAG] for version in live})


def _spare_runs(registry: Registry, live: Sequence[Any], ended: Sequence[Any]) -> list[str]:
    """Return the runs that neither made a live release nor trained one of its experts."""
    runs = release_runs(registry)
    domains = {(d.name, d.expert): d for v in live for d in registry.manifest(v).domains}
    trainings = {run.info.run_id: run for d in domains.values() for run in training_runs(runs, d)}
    # The run of a purged release has the purged domain's scores, so a copy without them stays.
    for version in ended:
        if version.tags[ENDED_TAG].endswith(PURGED) and version.run_id in trainings:
            copy_training(registry, trainings.pop(version.run_id))
    kept = {*trainings, *(version.run_id for version in live)}
    return [run.info.run_id for run in runs if run.info.run_id not in kept]


def _held(version: Any) -> list[str] | None:
    held: list[str] | None = json.loads(version.tags.get(_HELD_TAG, "null"))
    return held


def _needed(registry: Registry, live: Iterable[Any]) -> set[str]:
    needed = set()
    for version in live:
        needed |= {version.tags[MANIFEST_TAG], *registry.manifest(version).checksums()}
    return needed


def _delete_artifacts(registry: Registry, needed: Collection[str]) -> list[str]:
    spare = (digest for digest in registry.artifacts.checksums() if digest not in needed)
    return _delete(registry, [f"{registry.artifacts.folder}/{digest}" for digest in spare])


def _delete(registry: Registry, paths: Iterable[str]) -> list[str]:
    unreached = []
    for path in paths:
        try:
            registry.shelf.delete(path)
        except OSError as error:
            unreached.append(f"Artifact {path} ({error}).")
    return unreached
