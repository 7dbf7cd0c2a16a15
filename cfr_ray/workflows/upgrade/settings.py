"""An upgrade's settings: the old agent's, then each domain's own, then `--config`, then `--set`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cfr_ray.config.files import without_presets_model
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import DomainSettings, Settings
from cfr_ray.config.values import flatten, with_values
from cfr_ray.errors import SettingsError
from cfr_ray.models.hub import pin, pin_embedder
from cfr_ray.registry.manifest import Release
from cfr_ray.workflows.call_settings import CallSettings

_OF_A_TRAINING = ("train.", "data.", "expert.", "lear.")
_OF_MODEL_AND_MACHINE = (
    "backbone.",
    "cluster.",
    "encode.",
    "generate.batch_size",
    "generate.cache_tokens",
    "generate.prefill_tokens",
    "train.compile",
    "train.dtype",
    "train.gradient_checkpointing",
    "train.micro_batch_size",
    "train.workers",
    "train.zero_stage",
)
"""A new preset decides these, also where it leaves them at their defaults."""


class UpgradeSettings:
    """`begun` is the new agent's newest release, if an earlier run made one."""

    def __init__(
        self,
        old: Settings,
        begun: Release | None,
        requested: RequestedSettings,
        has_gpu: Callable[[], bool],
    ) -> None:
        self._old, self._requested = old, requested
        config, overrides = requested.config, requested.overrides
        self._reset = _OF_MODEL_AND_MACHINE if "preset" in config else ()
        self._review = {key: value for key, value in overrides.items() if key.startswith("review.")}
        lasting = requested.lasting
        if "backbone.model" in config:
            lasting = without_presets_model(lasting, config)
        self._lasting = config | lasting
        if begun:
            self._first = begun.manifest.defaults
            self._refuse_other_models()
        elif any(asked.get("method", old.method) != old.method for asked in (config, overrides)):
            self._first = CallSettings.of(None, requested, has_gpu).on(None)[1]
        else:
            self._first = self._pinned(self._inherited())
        self.defaults = self.call(begun, {}).on(begun)[1]
        requested.resolve(self.defaults, new=True)  # Refuses what the method does not take.

    def call(self, start: Release | None, values: dict[str, Any]) -> CallSettings:
        """The settings of one training with these values, as `learn` takes them."""
        requested, passing = RequestedSettings({}, values), values | self._review
        return CallSettings(
            start, requested, self._first, self._lasting, passing, uses_domain_defaults=False
        )

    def values_for(self, name: str, past: DomainSettings) -> dict[str, Any]:
        """What one training sets, on top of the new agent's defaults."""
        own, asked = self._own(past), self._asked(name)
        if "train.epochs" in asked:  # It is 0 because the old epochs were set.
            own.pop("train.min_steps", None)
        return own | asked

    def replaced(self, name: str, past: DomainSettings) -> dict[str, Any]:
        """The domain's own values that lose to `--config`."""
        asked, overrides = self._asked(name), self._requested.overrides
        now = dict(flatten(with_values(self.defaults, asked).model_dump()))
        return {
            key: value
            for key, value in self._own(past).items()
            if key in asked
            and now[key] != value
            and overrides.keys().isdisjoint((key, f"domains.{name}.{key}"))
        }

    def _own(self, past: DomainSettings) -> dict[str, Any]:
        """Where it differs from the old agent's defaults. Another method takes only `data.*`."""
        same = self._first.method == self._old.method
        usual = dict(flatten((self._old if same else Settings()).model_dump()))
        return {
            key: value
            for key, value in flatten(past.model_dump())
            if key.startswith(_OF_A_TRAINING if same else "data.")
            and not key.startswith(self._reset)
            and value != usual.get(key)
        }

    def _asked(self, name: str) -> dict[str, Any]:
        return {
            key.removeprefix(prefix): value
            for values in (self._requested.config, self._requested.overrides)
            for prefix in ("", f"domains.{name}.")
            for key, value in values.items()
            if key.startswith(prefix) and key.removeprefix(prefix).startswith(_OF_A_TRAINING)
        }

    def _inherited(self) -> Settings:
        old, asked = dict(flatten(self._old.model_dump())), self._lasting

        def is_kept(key: str) -> bool:
            own = key.split(".", 2)[2] if key.startswith("domains.") else key
            return own not in asked and not own.startswith(self._reset)

        kept = {key: value for key, value in old.items() if is_kept(key)}
        for model, dependents in {
            "backbone.model": ("backbone.revision", "backbone.image_size", "serve.upstream"),
            "router.text_embedder": ("router.text_embedder_revision",),
            "router.image_embedder": ("router.image_embedder_revision",),
        }.items():
            if str(asked.get(model, old[model])) != str(old[model]):
                kept |= dict.fromkeys(dependents)
        return with_values(Settings(), kept | asked)

    def _pinned(self, defaults: Settings) -> Settings:
        """A model that stays keeps its commit, so that the features of its heads stay too."""
        backbone, router, old = defaults.backbone, defaults.router, self._old
        stays = (backbone.model, backbone.revision) == (old.backbone.model, old.backbone.revision)
        if not stays or (backbone.revision is None and Path(backbone.model).is_dir()):
            backbone = pin(backbone)
        for key in [f"{view}_embedder" for view in router.embedded_views]:
            if any(
                router.embedders[k] != old.router.embedders[k] for k in (key, f"{key}_revision")
            ):
                router = pin_embedder(router, key)
        return defaults.model_copy(update={"backbone": backbone, "router": router})

    def _refuse_other_models(self) -> None:
        try:
            RequestedSettings(self._lasting, {}).resolve(self._first)
        except SettingsError as error:
            raise SettingsError(f"The new agent was begun with other settings. {error}") from None
