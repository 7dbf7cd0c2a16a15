"""New releases from stored moments alone: `forget` and `reroute`."""

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.registry.champions import finish_interrupted
from cfr_ray.registry.forgetting import note_forgetting
from cfr_ray.registry.manifest import Domain, Manifest, Release
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.store import CHALLENGER, Registry
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.locks import changing
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.commit import Change, commit

FINISHED = Verdict(True, "it had passed its review before the command was interrupted")


def _settings_after(manifest: Manifest) -> Settings:
    """Return a release's settings, but for the review settings that its own call gave."""
    return manifest.settings.model_copy(update={"review": manifest.defaults.review})


def without(base: Release, name: str) -> Change:
    """Return the change that leaves out a domain and its own settings, such as its description."""

    def cleared(settings: Settings) -> Settings:
        others = {k: v for k, v in settings.domains.items() if not k.startswith(f"{name}.")}
        return settings.model_copy(update={"domains": others})

    manifest = base.manifest
    base.require_domain(name)
    kept = tuple(domain for domain in manifest.domains if domain.name != name)
    defaults = cleared(manifest.defaults)
    # The release's own data settings may be this domain's.
    settings = cleared(_settings_after(manifest)).model_copy(update={"data": defaults.data})
    shared = manifest.shared if kept else None
    return Change(f"forget {name}", base, settings, defaults, kept, shared)


def with_domain(
    title: str, base: Release, domain: Domain, requested: RequestedSettings | None = None
) -> Change:
    """Return the change that puts this domain in the place of its namesake."""
    manifest, settings = base.manifest, _settings_after(base.manifest)
    if requested:
        settings = settings.model_copy(update={"review": requested.resolve(settings)[0].review})
    change = Change(title, base, settings, manifest.defaults, manifest.domains, manifest.shared)
    return change.having(domain)


def forget(
    registry: Registry, name: str, executor: Executor, progress: Progress
) -> tuple[Release, Verdict]:
    with changing(registry):
        if release := finish_interrupted(registry, f"forget {name}"):
            return release, FINISHED
        base = registry.release(CHALLENGER)
        change = without(base, name)
        note_forgetting(registry, [name, *base.require_domain(name).parts])
        return apply(registry, change, executor, progress)


def reroute(
    registry: Registry, requested: RequestedSettings, executor: Executor, progress: Progress
) -> tuple[Release, Verdict]:
    with changing(registry):
        base = registry.release(CHALLENGER)
        manifest = base.manifest
        requested.refuse_other_domains([domain.name for domain in manifest.domains])
        change = Change(
            " ".join(
                ["reroute", *(f"{key}={value}" for key, value in requested.overrides.items())]
            ),
            base,
            requested.resolve(_settings_after(manifest))[0],
            requested.resolve(manifest.defaults)[1],
            manifest.domains,
            manifest.shared,
            generate=False,
        )
        return apply(registry, change, executor, progress)


def apply(
    registry: Registry, change: Change, executor: Executor, progress: Progress
) -> tuple[Release, Verdict]:
    """The caller holds the agent's lock."""
    with Cache(registry.home, registry.agent, change.settings).scratch() as scratch:
        return commit(Context(executor, scratch, progress), registry, change)
