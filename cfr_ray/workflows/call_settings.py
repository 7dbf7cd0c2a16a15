"""The settings of one `learn` or `compare`, which lie on top of the agent's defaults."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.errors import InputError, SettingsError
from cfr_ray.models.hub import ModelSource, pin, pin_embedder
from cfr_ray.registry.manifest import Release


class CallSettings:
    def __init__(
        self, start: Release | None, requested: RequestedSettings, has_gpu: Callable[[], bool]
    ) -> None:
        self.start, self.requested = start, requested
        if start:
            self._first_defaults = start.manifest.defaults
            self.requested = _with_branches_resolved(requested, self._first_defaults)
        else:
            self._first_defaults = _pinned(requested.for_new_agent(has_gpu))
        self.common = self.on(start)[0]

    def on(self, base: Release | None) -> tuple[Settings, Settings]:
        """Return the settings of this call, and the agent's defaults after it."""
        first = self._first_defaults
        stored = base.manifest.defaults if base else first
        if first.models != stored.models:
            raise InputError("Another run gave this agent a different backbone meanwhile.")
        return self.requested.resolve(_with_folders_pinned(stored), new=self.start is None)

    def by_domain(self, names: Collection[str]) -> dict[str, Settings]:
        self.requested.refuse_other_domains(names)
        own = {name: self.requested.for_domain(self.common, name) for name in names}
        if any(each.train.deepspeed for each in own.values()) and not find_spec("deepspeed"):
            raise SettingsError("train.deepspeed: DeepSpeed is not installed here.")
        return own


def _pinned(defaults: Settings) -> Settings:
    backbone, router = pin(defaults.backbone), defaults.router
    for view in router.embedded_views:
        router = pin_embedder(router, f"{view}_embedder")
    return defaults.model_copy(update={"backbone": backbone, "router": router})


def _sources(settings: Settings) -> list[ModelSource]:
    router = settings.router
    embedders = (ModelSource.of_embedder(router, f"{v}_embedder") for v in router.embedded_views)
    return [ModelSource.of_backbone(settings.backbone), *embedders]


def _with_folders_pinned(stored: Settings) -> Settings:
    """Give a digest to each local model of a stored agent that has none."""
    pinned = stored
    for source in _sources(stored):
        if source.revision is None and Path(source.model).is_dir():
            section, _, field = source.revision_setting.partition(".")
            digest = source.digest(source.copy or Path(source.model))
            changed = getattr(pinned, section).model_copy(update={field: digest})
            pinned = pinned.model_copy(update={section: changed})
    return pinned


def _with_branches_resolved(requested: RequestedSettings, agent: Settings) -> RequestedSettings:
    """Replace a branch or tag by the agent's commit if it names that, so a rerun is accepted."""
    overrides = dict(requested.overrides)
    for source in _sources(agent):
        asked = overrides.get(source.revision_setting)
        if asked not in (None, source.revision):
            with suppress(SettingsError):  # `resolve` then refuses it.
                if replace(source, revision=str(asked)).pinned()[1] == source.revision:
                    overrides[source.revision_setting] = source.revision
    return replace(requested, overrides=overrides)
