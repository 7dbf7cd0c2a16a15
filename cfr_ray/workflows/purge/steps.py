"""`forget --purge`: take a domain out of service, then delete all that came from it."""

from dataclasses import replace

from cfr_ray.errors import NotFoundError
from cfr_ray.registry.champions import finish_interrupted
from cfr_ray.registry.comparisons import runs_comparing
from cfr_ray.registry.deleting import end_release, ended_holders, names_in, sweep
from cfr_ray.registry.forgetting import note_forgetting
from cfr_ray.registry.history import live_releases
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import CHALLENGER, CHAMPION, PURGED, Registry
from cfr_ray.results import Purge
from cfr_ray.runtime.executor import Executor
from cfr_ray.runtime.locks import changing
from cfr_ray.runtime.progress import Progress
from cfr_ray.serving.jobs.purging import delete_jobs
from cfr_ray.stages.commit import Change
from cfr_ray.workflows.purge.traces import (
    clear_caches,
    derived_experts,
    in_related_agents,
    untracked_copies,
    was_attempted,
)
from cfr_ray.workflows.revise import apply, without


def delete_domain(registry: Registry, name: str, executor: Executor, progress: Progress) -> Purge:
    """Delete a domain, and list what stays. The agent need not have a release.

    Every step looks at what is left to do, so it can be run again after a crash.
    """
    if not registry.home.server and not registry.home.folder.is_dir():
        raise _unknown(registry, name, [])
    with changing(registry):
        registry.require_manage()
        live = live_releases(registry)
        holders = [release for release in live if _mentions(release, name)]
        ended = ended_holders(registry, name)
        elsewhere = in_related_agents(registry, name, holders)
        if not (holders or any(ended.values()) or was_attempted(registry, name, live)):
            raise _unknown(registry, name, elsewhere)
        _move_aliases(registry, name, executor, progress)
        if registry.exists():
            own = filter(None, (release.manifest.domain(name) for release in holders))
            note_forgetting(registry, {name, *(part for each in own for part in each.parts)})
        numbers = [release.number for release in holders]
        left = elsewhere + derived_experts(registry, name, [*numbers, *ended])
        left += clear_caches(registry, name, live)
        left += delete_jobs(registry.home, registry.agent, name)
        # Those that had ended are marked too, since a server may still have one in memory.
        for number in (*numbers, *ended):
            end_release(registry, number, name + PURGED, purged=name)
        if registry.exists():
            left += sweep(registry, runs_comparing(registry, name))
        head = registry.head()
    domains = filter(None, (release.manifest.domain(name) for release in holders))
    if parts := sorted({part for domain in domains for part in domain.parts} - {name}):
        left.append(f"{', '.join(parts)}, in releases from before the merge. Purge each by name.")
    if head and head.manifest.shared:
        left.append(
            "What it taught the shared weights, which the other experts depend on. Only a new "
            "agent, learned without it, removes that."
        )
    return Purge(ended=numbers, not_reached=left + untracked_copies(registry))


def _unknown(registry: Registry, name: str, elsewhere: list[str]) -> NotFoundError:
    message = f"No release of {registry.agent} has a domain {name!r}. Check --home and --agent."
    return NotFoundError("\n".join([message, *elsewhere]))


def _mentions(release: Release, name: str) -> bool:
    return name in names_in(release.manifest)


def _move_aliases(registry: Registry, name: str, executor: Executor, progress: Progress) -> None:
    """A champion and a waiting challenger each lose the domain, and keep their aliases."""
    finish_interrupted(registry, f"forget {name}")
    champion, challenger = registry.find(CHAMPION), registry.head()
    if challenger is None:
        return
    if _mentions(challenger, name):
        challenger.require_domain(name)  # Refuse a merged one before anything moves.
    if champion and _mentions(champion, name):
        together = champion.number == challenger.number
        aliases = (CHALLENGER, CHAMPION) if together else (CHAMPION,)
        apply(registry, _purged(champion, name, aliases), executor, progress)
    if _mentions(challenger := registry.release(CHALLENGER), name):
        apply(registry, _purged(challenger, name, (CHALLENGER,)), executor, progress)


def _purged(base: Release, name: str, aliases: tuple[str, ...]) -> Change:
    return replace(without(base, name), aliases=aliases)
