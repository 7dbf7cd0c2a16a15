"""The settings of one `learn` or `compare`, which lie on top of the agent's defaults."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cfr_ray.config.requested import RequestedSettings, with_unfixed
from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.errors import InputError, SettingsError
from cfr_ray.models.hub import ModelSource, pin, pin_embedder
from cfr_ray.registry.manifest import Domain, Release


@dataclass(frozen=True)
class CallSettings:
    start: Release | None
    """The agent's newest release when the call began."""
    requested: RequestedSettings
    first: Settings
    """The agent's defaults at that time or, for a new agent, those that it begins with."""
    lasting: dict[str, Any]
    """The values that become the agent's defaults."""
    passing: dict[str, Any]
    """The values of this call, which lie on top of those."""
    uses_domain_defaults: bool = True
    """Whether a stored `domains.NAME.*` applies. `upgrade` has each training's own settings."""
    chooses_embedder: bool = False
    """Whether the rows' language may still decide the text embedder."""

    @classmethod
    def of(
        cls, start: Release | None, requested: RequestedSettings, has_gpu: Callable[[], bool]
    ) -> "CallSettings":
        """Raises SettingsError for what the agent cannot take."""
        if start:
            first = start.manifest.defaults
            requested = _with_branches_resolved(requested, first)
        else:
            first = _pinned(requested.for_new_agent(has_gpu))
        requested.resolve(_with_folders_pinned(first), new=start is None)
        values = (requested.config if start else {}) | requested.overrides
        is_open = not start and "router.text_embedder" not in requested.config | values
        return cls(start, requested, first, requested.lasting, values, chooses_embedder=is_open)

    def with_text_embedder(self, model: str) -> "CallSettings":
        """For a new agent. This downloads the model."""
        changes = {"text_embedder": model, "text_embedder_revision": None}
        router = pin_embedder(self.first.router.model_copy(update=changes), "text_embedder")
        return replace(self, first=self.first.model_copy(update={"router": router}))

    @cached_property
    def common(self) -> Settings:
        """The call's settings, before any domain's own."""
        return self.on(self.start)[0]

    def on(self, base: Release | None) -> tuple[Settings, Settings]:
        """Return the settings of this call on top of a release, and the defaults after it."""
        stored = base.manifest.defaults if base else self.first
        if stored.models != self.first.models:
            raise InputError("Another run gave this agent a different backbone meanwhile.")
        defaults = with_unfixed(_with_folders_pinned(stored), self.lasting)
        return with_unfixed(defaults, self.passing), defaults

    def for_domain(self, settings: Settings, name: str) -> Settings:
        return self.requested.for_domain(settings, name) if self.uses_domain_defaults else settings

    def by_domain(self, names: Collection[str]) -> dict[str, Settings]:
        self.requested.refuse_other_domains(names)
        own = {name: self.for_domain(self.common, name) for name in names}
        if any(each.train.deepspeed for each in own.values()) and not find_spec("deepspeed"):
            raise SettingsError("train.deepspeed: DeepSpeed is not installed here.")
        return own


def with_known_reading(
    settings: Settings,
    known: Domain | None,
    requested: RequestedSettings,
    name: str,
    *,
    lists: bool,
) -> Settings:
    """More rows of a domain are read as its others were, unless the call says otherwise.

    That covers its out-of-scope answer and, with `lists`, that a row has several labels.
    """
    if known is None:
        return settings
    values, past = (
        {"data.none": settings.data.none or known.none},
        known.trainings[-1].settings.data,
    )
    if lists and past.lists == "labels":
        values |= {"data.lists": past.lists, "data.scorer": past.scorer}
    return with_values(settings, {k: v for k, v in values.items() if not requested.sets(k, name)})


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
