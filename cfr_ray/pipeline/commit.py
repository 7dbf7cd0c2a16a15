"""Stage 5: solve, assess, review and release. The caller holds the agent's lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cfr_ray.data.location import Location
from cfr_ray.errors import StorageError
from cfr_ray.pipeline.assess import assess
from cfr_ray.pipeline.encoded_rows import EncodedRows
from cfr_ray.pipeline.reduce import solve_router
from cfr_ray.progress import Progress
from cfr_ray.registry.manifest import Domain, Manifest, Release, Stage
from cfr_ray.registry.review import Verdict, describe, review
from cfr_ray.registry.store import CHALLENGER, CHAMPION, Registry
from cfr_ray.registry.tracking import log_run
from cfr_ray.settings import Settings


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
    encoded_tests: Mapping[str, EncodedRows] = field(default_factory=dict)
    losses: Sequence[float] = ()
    skipped_rows: Mapping[str, int] = field(default_factory=dict)


def commit(
    registry: Registry, change: Change, scratch: Location, progress: Progress
) -> tuple[Release, Verdict]:
    """Artifacts are written first and aliases move last, so a crash leaves the old release."""
    head = registry.aliases().get(CHALLENGER)
    manifest = _assessed(registry, change, scratch, progress)
    champion = registry.find(CHAMPION)
    verdict = review(manifest, champion)
    if change.aliases:
        verdict = Verdict(CHAMPION in change.aliases, "a purge does not wait for a review")
    run_id = log_run(registry, manifest, change.losses, change.skipped_rows)
    # The lock covers one cluster. This catches a change from beyond it, or from MLflow's pages.
    if registry.aliases().get(CHALLENGER) != head:
        raise StorageError("The agent was changed from elsewhere meanwhile. Run this again.")
    release = registry.publish(manifest, run_id, *describe(manifest, champion, verdict))
    for alias in change.aliases or (CHALLENGER, *[CHAMPION] * verdict.promoted):
        registry.point(alias, release.number)
    return release, verdict


def _assessed(
    registry: Registry, change: Change, scratch: Location, progress: Progress
) -> Manifest:
    artifacts = registry.artifacts
    with progress.stage("Solving the router"):
        moments = {
            d.name: artifacts.weights(d.moments, f"the moments of {d.name}") for d in change.domains
        }
        router = solve_router(moments, change.settings.router)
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
    draft = Release(0, manifest, artifacts)
    domains = assess(draft, change.encoded_tests, scratch, progress, generate=change.generate)
    accuracy = {domain.name: domain.score.accuracy if domain.score else None for domain in domains}
    earlier = [
        stage.model_copy(
            update={"accuracy": {n: a for n, a in stage.accuracy.items() if n in accuracy}}
        )
        for stage in (change.base.stages if change.base else ())
        if stage.learned in accuracy
    ]
    stages = (*earlier, Stage(release=None, learned=change.learned, accuracy=accuracy))
    return manifest.model_copy(update={"domains": domains, "stages": stages})
