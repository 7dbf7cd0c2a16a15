"""A release as it would be had it learned only some of its domains."""

from collections.abc import Collection
from dataclasses import replace

from cfr_ray.registry.manifest import Domain, Release


def only_domains(release: Release, names: Collection[str] | None) -> Release:
    """Return the release without the other domains. None keeps them all.

    Its router is solved again from these domains' moments, since scores and familiarity depend on
    every domain that a router knows.
    """
    if names is None:
        return release
    manifest = release.manifest

    def with_known_parts(domain: Domain) -> Domain:
        parts = {name: part for name, part in domain.parts.items() if name in names}
        return domain.model_copy(update={"parts": parts})

    kept = tuple(with_known_parts(each) for each in manifest.domains if each.name in names)
    router = manifest.router if len(kept) == len(manifest.domains) else ""
    changes = {"domains": kept, "router": router, "stages": (), "corrections": None}
    return replace(release, manifest=manifest.model_copy(update=changes))
