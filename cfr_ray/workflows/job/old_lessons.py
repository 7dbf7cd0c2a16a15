"""Ending the old releases that a server made from its log, which would otherwise fill the disk."""

from cfr_ray.errors import CfrError
from cfr_ray.registry.champions import settle
from cfr_ray.registry.deleting import end_release, sweep
from cfr_ray.registry.history import live_releases
from cfr_ray.registry.manifest import Manifest
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.locks import changing
from cfr_ray.runtime.progress import Progress

KEPT = 10


def end_old_lessons(registry: Registry, progress: Progress) -> None:
    """Once there are twice `KEPT`, end all but the newest. A release that a person made stays."""
    try:
        with changing(registry):
            own = [each.number for each in live_releases(registry) if _is_lesson(each.manifest)]
            if len(own) < 2 * KEPT:
                return
            registry.require_manage()
            needed = {*registry.aliases().values(), *settle(registry)[-2:]}
            for number in sorted({*own[:-KEPT]} - needed):
                end_release(registry, number, "the server has learned newer ones from its log.")
            sweep(registry)
    except CfrError as error:
        progress.warn([f"Old releases were not deleted, so `gc` has to be run: {error}"])


def _is_lesson(manifest: Manifest) -> bool:
    learned = manifest.domain(manifest.stages[-1].learned or "") if manifest.stages else None
    is_learning = manifest.change.startswith(("learn ", "extend ", "replace "))
    return bool(is_learning and learned and learned.trainings[-1].logged)
