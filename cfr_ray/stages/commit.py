"""Committing: solve, assess, review and release. The caller holds the agent's lock."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cfr_ray.config.settings import Settings
from cfr_ray.data.rows import Rows
from cfr_ray.errors import ChangedMeanwhileError
from cfr_ray.registry.champions import move, settle
from cfr_ray.registry.damage import find_damage
from cfr_ray.registry.deleting import end_release
from cfr_ray.registry.manifest import Domain, Manifest, Release, Stage
from cfr_ray.registry.review import Verdict, describe, review
from cfr_ray.registry.routers import drop_spare_routers
from cfr_ray.registry.run_data import RunData
from cfr_ray.registry.store import CHALLENGER, CHAMPION, PURGE_REASON, Registry
from cfr_ray.registry.tracking import log_run, log_scores
from cfr_ray.runtime.executor import Context, Size
from cfr_ray.stages.assess import assess
from cfr_ray.stages.encoded_rows import EncodedRows
from cfr_ray.stages.reduce import solve_router
from cfr_ray.training.result import TrainingResult


@dataclass(frozen=True)
class Change:
    """The next release, before its router is solved. Its artifacts are stored already."""

    title: str
    base: Release | None
    settings: Settings
    defaults: Settings
    domains: tuple[Domain, ...]
    shared: str | None
    learned: str | None = None
    generate: bool = True
    """Load the backbone for test rows that need a new answer."""
    aliases: tuple[str, ...] | None = None
    """Move these, whatever the review says."""
    encoded_tests: Mapping[str, EncodedRows | Rows] = field(default_factory=dict)
    training: TrainingResult | None = None
    skipped_rows: Mapping[str, int] = field(default_factory=dict)
    data: Sequence[RunData] = ()
    """The rows that were read for it."""
    finish: Callable[[Context, Release], Manifest] | None = None
    """Adds to the assessed draft, before its review."""
    earlier: Sequence[Stage] | None = None
    """In place of the stages of `base`."""

    def having(self, domain: Domain) -> "Change":
        """The same change with this domain added, or put in the place of its namesake."""
        domains = {each.name: each for each in (*self.domains, domain)}
        return replace(self, domains=tuple(domains.values()))


def commit(context: Context, registry: Registry, change: Change) -> tuple[Release, Verdict]:
    """Artifacts are written first and aliases move last, so a crash leaves the old release."""
    settle(registry)
    aliases = registry.aliases()
    if not change.aliases and aliases.get(CHALLENGER) != (change.base and change.base.number):
        raise _changed()
    draft = _assessed(context, registry, change)
    if change.finish:
        draft = replace(draft, manifest=change.finish(context, draft))
    manifest, champion = draft.manifest, registry.find(CHAMPION)
    verdict = review(manifest, champion)
    if change.aliases:
        verdict = Verdict(CHAMPION in change.aliases, PURGE_REASON)
    elif damage := find_damage(draft):
        verdict = Verdict(False, " ".join(damage).removesuffix("."), failed=True)
    run_id = log_run(
        registry, manifest, change.training, change.skipped_rows, change.data, context.began
    )
    # The agent's lock does not stop a rollback from another machine, or MLflow's own pages. And
    # an alias has no compare-and-swap, so look again as late as can be.
    if registry.aliases() != aliases:
        raise _changed()
    release = registry.publish(manifest, run_id, *describe(manifest, champion, verdict))
    log_scores(registry, run_id, release)
    if registry.aliases() != aliases:
        end_release(registry, release.number, "the agent was changed from elsewhere meanwhile.")
        raise _changed()
    move(registry, release.number, change.aliases or (CHALLENGER, *[CHAMPION] * verdict.promoted))
    drop_spare_routers(registry, aliases.values())
    return release, verdict


def _changed() -> ChangedMeanwhileError:
    return ChangedMeanwhileError("Something else changed the agent meanwhile. Run this again.")


def solved(context: Context, registry: Registry, change: Change) -> Release:
    """A draft of the release, with its router solved. It has no number and no new scores."""
    artifacts = registry.artifacts
    with context.progress.stage("Solving the router"):
        moments = {
            d.name: artifacts.weights(d.moments, f"the moments of {d.name}") for d in change.domains
        }
        settings = change.settings
        if not any(domain.is_trained for domain in change.domains):
            settings = context.executor.without_backbone(settings, Size())
        router = solve_router(context.executor, moments, settings)
    manifest = Manifest(
        change=change.title,
        parent=change.base.number if change.base else None,
        settings=change.settings,
        defaults=change.defaults,
        domains=change.domains,
        router=artifacts.write(router.dump()),
        router_sha256=router.sha256,
        shared=change.shared,
    )
    return Release(0, manifest, artifacts)


def _assessed(context: Context, registry: Registry, change: Change) -> Release:
    """The draft with each domain's scores, and a new row of the metric matrix."""
    draft = solved(context, registry, change)
    domains = assess(
        context,
        draft,
        change.base,
        change.encoded_tests,
        generate=change.generate,
        may_skip_judge=bool(change.aliases),
    )
    accuracy = {domain.name: domain.score.accuracy if domain.score else None for domain in domains}
    before = change.base.stages if change.base else ()
    earlier = [
        stage.model_copy(
            update={"accuracy": {n: a for n, a in stage.accuracy.items() if n in accuracy}}
        )
        for stage in (before if change.earlier is None else change.earlier)
        if stage.learned in accuracy
    ]
    stages = (*earlier, Stage(release=None, learned=change.learned, accuracy=accuracy))
    manifest = draft.manifest.model_copy(update={"domains": domains, "stages": stages})
    return replace(draft, manifest=manifest)
