"""New releases from stored moments alone: `forget` and `reroute`."""

from cfr_ray.cluster import ray_session
from cfr_ray.configuration import Choices
from cfr_ray.errors import NotFoundError
from cfr_ray.pipeline.cache import Cache
from cfr_ray.pipeline.commit import Change, commit
from cfr_ray.pipeline.locks import changing
from cfr_ray.progress import Progress
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.store import CHALLENGER, Registry


def without(base: Release, name: str) -> Change:
    manifest = base.manifest
    if manifest.domain(name) is None:
        known = ", ".join(domain.name for domain in manifest.domains) or "nothing"
        raise NotFoundError(f"Release {base.number} has no domain {name!r}. It knows {known}.")
    kept = tuple(domain for domain in manifest.domains if domain.name != name)
    shared = manifest.shared if kept else None
    return Change(f"forget {name}", base, manifest.settings, manifest.defaults, kept, shared)


def forget(registry: Registry, name: str, progress: Progress) -> tuple[Release, Verdict]:
    with changing(registry):
        return apply(registry, without(registry.release(CHALLENGER), name), progress)


def reroute(registry: Registry, choices: Choices, progress: Progress) -> tuple[Release, Verdict]:
    choices.allow_only("router.", "review.")
    with changing(registry):
        base = registry.release(CHALLENGER)
        manifest = base.manifest
        change = Change(
            " ".join(["reroute", *(f"{key}={value}" for key, value in choices.overrides.items())]),
            base,
            choices.resolve(manifest.settings)[0],
            choices.resolve(manifest.defaults)[1],
            manifest.domains,
            manifest.shared,
            generate=False,
        )
        return apply(registry, change, progress)


def apply(registry: Registry, change: Change, progress: Progress) -> tuple[Release, Verdict]:
    """The caller holds the agent's lock."""
    with ray_session(), Cache(registry.home, registry.agent, change.settings).scratch() as scratch:
        return commit(registry, change, scratch, progress)
