"""Where a domain lives on outside its own releases: other agents, other experts, failed runs."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from cfr_ray.errors import CfrError
from cfr_ray.registry.comparisons import runs_comparing
from cfr_ray.registry.history import live_releases
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.origin import related_agents
from cfr_ray.registry.store import Registry
from cfr_ray.registry.teacher_files import verdicts_of
from cfr_ray.registry.tracking import DOMAIN_TAG, release_runs
from cfr_ray.runtime.cache import caches_of


def was_attempted(registry: Registry, name: str, releases: Sequence[Release]) -> bool:
    """Return whether a `learn` or `compare` of this domain began, even if it released nothing."""
    if registry.home.has_lock(f"domain-{registry.agent}.{name}"):
        return True
    if _has_checkpoints(registry, name, releases):
        return True
    learned = (run.data.tags.get(DOMAIN_TAG) for run in release_runs(registry))
    return name in learned or bool(runs_comparing(registry, name))


def in_related_agents(registry: Registry, name: str, holders: Sequence[Release]) -> list[str]:
    """List the domain in each agent that `upgrade` links to this one, with its purge command."""
    own = [domain for release in holders if (domain := release.manifest.domain(name))]
    names = {name, *(part for domain in own for part in domain.parts)}
    rows = {training.checksum for domain in own for training in domain.trainings}

    def has_it(domain: Domain) -> bool:
        # An upgrade drops the names of merged domains, so their rows tell.
        same_rows = any(training.checksum in rows for training in domain.trainings)
        return same_rows or not names.isdisjoint((domain.name, *domain.parts))

    lines = []
    for agent in related_agents(registry):
        other = Registry(registry.home, agent)
        try:
            releases = live_releases(other)
        except CfrError as error:
            lines.append(f"Whatever agent {agent} has of it, which cannot be read: {error}")
            continue
        # Newest first, since a merged domain has to be purged before its parts.
        found = [d.name for each in reversed(releases) for d in each.manifest.domains if has_it(d)]
        if not found and _has_checkpoints(other, name, releases):
            found = [name]
        lines += [
            f"{each} in agent {agent}, which `upgrade` links to this one. To delete it, run: "
            + registry.home.command(agent, "forget", each, "--purge")
            for each in dict.fromkeys(found)
        ]
    return lines


def derived_experts(registry: Registry, name: str, held_in: Collection[int]) -> list[str]:
    """List the experts that may have started from the domain's, directly or through another.

    Those were trained after its first release, by a method or setting that copies an expert.
    """
    if not held_in:
        return []
    derived, seen = set(), set()
    for release in reversed(live_releases(registry)):
        if release.number in held_in:
            continue
        later = {s.learned for s in release.stages if (s.release or 0) >= min(held_in)}
        for domain in release.manifest.domains:
            if not domain.is_trained or domain.name not in later or domain.expert in seen:
                continue
            seen.add(domain.expert)
            starts = [
                "nearest" if each.settings_lost else each.settings.train.start
                for each in domain.trainings
            ]
            if release.manifest.settings.spec.sequential or "nearest" in starts:
                derived.add(domain.name)
    if not derived:
        return []
    return [
        f"The experts of {', '.join(sorted(derived))}, which may have started from the weights of "
        f"{name}. To remove that, purge each of them, and then learn them again."
    ]


def clear_caches(registry: Registry, name: str, releases: list[Release]) -> list[str]:
    """Delete the domain's checkpoints and all kept results. List what could not be deleted."""
    verdicts_of(registry.home, registry.agent).path.unlink(missing_ok=True)
    left = []
    for cache in caches_of(registry.home, registry.agent, releases):
        try:
            cache.checkpoints(name).delete_folder()
            cache.kept.delete_folder()
            cache.clear_dead_runs()
        except (OSError, CfrError) as error:
            left.append(f"Its checkpoints in {cache.checkpoints(name)} ({error}).")
    return left


def untracked_copies(registry: Registry) -> list[str]:
    return [
        *(f"{backup}, a backup." for backup in registry.home.folder.glob("mlflow.db.backup-*")),
        "Logs from `serve --log`, and files from `inbox --out`, which are not covered. "
        "They hold its requests and answers until they expire or you delete them.",
        "Exports, reports, predictions and copies of the home, which are not tracked.",
    ]


def _has_checkpoints(registry: Registry, name: str, releases: Sequence[Release]) -> bool:
    for cache in caches_of(registry.home, registry.agent, releases):
        with suppress(OSError, CfrError):  # A bucket may be out of reach.
            if cache.checkpoints(name).is_folder():
                return True
    return False
