"""The settings of one `learn` or `compare`, which lie on top of the agent's defaults."""

from collections.abc import Callable, Collection
from importlib.util import find_spec

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.errors import InputError, SettingsError
from cfr_ray.models.hub import pin, pin_embedder
from cfr_ray.registry.manifest import Release


class CallSettings:
    def __init__(
        self, start: Release | None, requested: RequestedSettings, has_gpu: Callable[[], bool]
    ) -> None:
        self.start, self.requested = start, requested
        self.warnings: list[str] = []
        if start:
            self._first_defaults = start.manifest.defaults
        else:
            self._first_defaults = self._pinned(requested.for_new_agent(has_gpu))
        self.common = self.on(start)[0]

    def on(self, base: Release | None) -> tuple[Settings, Settings]:
        """Return the settings of this call, and the agent's defaults after it."""
        first = self._first_defaults
        stored = base.manifest.defaults if base else first
        if first.models != stored.models:
            raise InputError("Another run gave this agent a different backbone meanwhile.")
        return self.requested.resolve(stored, new=self.start is None)

    def by_domain(self, names: Collection[str]) -> dict[str, Settings]:
        self.requested.refuse_other_domains(names)
        own = {name: self.requested.for_domain(self.common, name) for name in names}
        if any(each.train.deepspeed for each in own.values()) and not find_spec("deepspeed"):
            raise SettingsError("train.deepspeed: DeepSpeed is not installed here.")
        return own

    def _pinned(self, defaults: Settings) -> Settings:
        """With no hub, an agent does without the embedders that nobody asked for by name."""
        backbone, router = pin(defaults.backbone), defaults.router
        for key in [f"{view}_embedder" for view in router.embedded_views]:
            if self.requested.asked(f"router.{key}"):
                router = pin_embedder(router, key)
                continue
            try:
                if not self.warnings:  # The hub would only take as long again not to answer.
                    router = pin_embedder(router, key)
                    continue
            except SettingsError as error:
                self.warnings.append(f"{error} So this agent routes on the backbone's views.")
            router = router.model_copy(update={key: None})
        return defaults.model_copy(update={"backbone": backbone, "router": router})
