"""Reading releases, from MLflow or from an exported folder."""

from typing import Protocol

from cfr_ray.registry.export import Export
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release


class ReleaseReader(Protocol):
    def aliases(self) -> dict[str, int]: ...
    def number(self, reference: int | str) -> int: ...
    def release(self, reference: int | str) -> Release: ...


def open_reader(home: Home, agent: str) -> ReleaseReader:
    if home.is_export:
        return Export(home.folder)
    from cfr_ray.registry.store import Registry  # An export opens without MLflow.

    return Registry(home, agent)
