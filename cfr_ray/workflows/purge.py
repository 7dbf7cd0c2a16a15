"""`forget --purge`: take a domain out of service, then delete all that came from it."""

from dataclasses import replace

from cfr_ray.config.settings import Settings
from cfr_ray.errors import CfrError, NotFoundError
from cfr_ray.registry.comparisons import runs_comparing
from cfr_ray.registry.history import end_release, live_releases, mark_purged, sweep, was_purged
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import CHALLENGER, CHAMPION, Registry
from cfr_ray.results import Purge
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Executor
from cfr_ray.runtime.locks import changing
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.commit import Change
from cfr_ray.workflows.revise import apply, without


def purge(
    registry: Registry, name: str, executor: Executor, progress: Progress
) -> tuple[Release, Purge]:
    """Every step looks at what is left to do, so it can be run again after a crash."""
    with changing(registry, executor.stop_workers):
        holders = [release for release in live_releases(registry) if _mentions(release, name)]
        head = registry.release(CHALLENGER)
        cache = Cache(registry.home, registry.agent, head.manifest.settings)
        if not (holders or was_purged(registry, name) or cache.checkpoints(name).is_folder()):
            raise NotFoundError(f"No release of {registry.agent} has a domain {name!r}.")
        _move_aliases(registry, name, executor, progress)
        left = []
        used = {r.manifest.settings.cache: r.manifest.settings for r in (head, *holders)}
        for settings in used.values():
            try:
                cache = Cache(registry.home, registry.agent, settings)
                cache.checkpoints(name).delete_folder()
                cache.kept.delete_folder()
                cache.clear_dead_runs()
            except (OSError, CfrError) as error:
                left.append(f"Its checkpoints in {settings.cache.dir} ({error}).")
        mark_purged(registry, name)
        for release in holders:
            end_release(registry, release.number, f"{name} was purged.")
        _, unreached = sweep(registry, runs_comparing(registry, name))
        head = registry.release(CHALLENGER)
    left += unreached
    domains = filter(None, (release.manifest.domain(name) for release in holders))
    if parts := sorted({part for domain in domains for part in domain.parts} - {name}):
        left.append(f"{', '.join(parts)}, in releases from before the merge. Purge each by name.")
    if head.manifest.shared:
        left.append(
            "What it taught the shared weights, which the other experts depend on. Only a new "
            "agent, learned without it, removes that."
        )
    left += [f"{backup}, a backup." for backup in registry.home.folder.glob("mlflow.db.backup-*")]
    left.append(
        "Logs from `cfr serve --log`, and files from `cfr inbox --out`, which are not covered. "
        "They hold its requests and answers until they expire or you delete them."
    )
    left.append("Exports, reports, predictions and copies of the home, which are not tracked.")
    return head, Purge(ended=[release.number for release in holders], not_reached=left)


def _mentions(release: Release, name: str) -> bool:
    return release.manifest.domain(name) is not None or name in release.manifest.merged_into


def _move_aliases(registry: Registry, name: str, executor: Executor, progress: Progress) -> None:
    """A champion and a waiting challenger each lose the domain, and keep their aliases."""
    champion, challenger = registry.find(CHAMPION), registry.release(CHALLENGER)
    if _mentions(challenger, name):
        challenger.require_domain(name)  # Refuse a merged one before anything moves.
    if champion and _mentions(champion, name):
        together = champion.number == challenger.number
        aliases = (CHALLENGER, CHAMPION) if together else (CHAMPION,)
        apply(registry, _purged(champion, name, aliases), executor, progress)
    if _mentions(challenger := registry.release(CHALLENGER), name):
        apply(registry, _purged(challenger, name, (CHALLENGER,)), executor, progress)


def _purged(base: Release, name: str, aliases: tuple[str, ...]) -> Change:
    def cleared(settings: Settings) -> Settings:
        others = {k: v for k, v in settings.domains.items() if not k.startswith(f"{name}.")}
        return settings.model_copy(update={"domains": others})

    # The release's own data settings may be this domain's, such as its description.
    defaults = cleared(base.manifest.defaults)
    settings = cleared(base.manifest.settings).model_copy(update={"data": defaults.data})
    return replace(without(base, name), settings=settings, defaults=defaults, aliases=aliases)
