"""Finding a release's missing or damaged files, and saying how to get past them."""

from collections.abc import Iterator

from cfr_ray.config.command_line import cfr_command
from cfr_ray.errors import StorageError
from cfr_ray.registry.manifest import Domain, Release

_RESTORE = "Restore the artifact from a backup, or roll back to a release without it"


def find_damage(release: Release, *, everything: bool = False) -> list[str]:
    """Read what answering needs and, with `everything`, the moments and test records too."""
    return [
        f"{fault} {_RESTORE} ({cfr_command('rollback')}){other_ways}."
        for digest, what, other_ways in _parts(release, everything)
        if (fault := release.artifacts.fault(digest, what))
    ]


def require_whole(release: Release) -> None:
    if damage := find_damage(release):
        raise StorageError("\n".join([f"Release {release.number} cannot be served.", *damage]))


def is_damaged(release: Release, domain: Domain) -> bool:
    return any(release.artifacts.fault(digest, what) for digest, what in _files(domain, True))


def _parts(release: Release, everything: bool) -> Iterator[tuple[str, str, str]]:
    manifest = release.manifest
    if release.stores_router:
        yield manifest.router, "the router", f", or solve it again ({cfr_command('reroute')})"
    else:
        everything = True
    if manifest.shared:
        yield manifest.shared, "the shared weights", ""
    for domain in manifest.domains:
        uri = domain.trainings[0].uri
        data = f"{domain.name}={'DATA' if uri.startswith('python://') else uri}"
        learn, forget = cfr_command("learn", data, "--replace"), cfr_command("forget", domain.name)
        ways = f", or learn the domain again ({learn}), or forget it ({forget})"
        yield from ((digest, what, ways) for digest, what in _files(domain, everything))


def _files(domain: Domain, everything: bool) -> Iterator[tuple[str, str]]:
    yield domain.expert, f"the expert {domain.name}"
    if domain.readout and domain.is_trained:
        yield domain.readout, f"the expert {domain.name}"
    if everything:
        for digest in dict.fromkeys(filter(None, (domain.moments, domain.head_moments))):
            yield digest, f"the moments of {domain.name}"
        for digest in (digest for t in domain.tests for digest in (t.features, t.answers)):
            yield digest, f"the test record of {domain.name}"
