"""What one call asks for, laid over the agent's defaults."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfr_ray.config.command_line import cfr_command
from cfr_ray.config.files import Config, read_config, without_presets_model
from cfr_ray.config.lifetimes import (
    UNUSED_BY_METHOD,
    WITHOUT_HEADS,
    commands_using,
    lasts,
    plain_key,
)
from cfr_ray.config.settings import Settings, TeacherSettings
from cfr_ray.config.values import ANY_METHOD, flatten, with_implied, with_values
from cfr_ray.errors import SettingsError

_EMBEDDERS = ("router.text_embedder", "router.image_embedder")


@dataclass(frozen=True)
class RequestedSettings:
    """What one call asks for, by dotted key."""

    config: dict[str, Any]
    overrides: dict[str, Any]

    @classmethod
    def of(
        cls, config: Config = None, overrides: Mapping[str, Any] | None = None
    ) -> "RequestedSettings":
        requested = cls(read_config(config), with_implied(dict(flatten(overrides or {}))))
        if "preset" in requested.overrides:
            raise SettingsError("preset: no such setting. Name a preset with --config.")
        with_values(ANY_METHOD, requested.config | requested.overrides)
        return requested

    def for_command(self, command: str) -> "RequestedSettings":
        """Return these settings, or refuse an override that the command would ignore."""
        for key in reversed(self.overrides):  # Those that the user gave come last.
            if command not in (commands := commands_using(key)):
                raise SettingsError(
                    f"{key}: `{command}` does not use this setting, so leave it out. "
                    f"It applies only to {', '.join(commands)}."
                )
        return self

    @property
    def lasting(self) -> dict[str, Any]:
        """The overrides that a release keeps as the agent's defaults."""
        return {key: value for key, value in self.overrides.items() if lasts(key)}

    def refuse_unkept(self, defaults: Settings) -> None:
        """Refuse a lasting override that these defaults lack, since the call made no release."""
        fixed = fixed_keys(defaults)
        for key, value in self.lasting.items():
            if key.startswith(fixed) or with_values(defaults, {key: value}) == defaults:
                continue
            advice = "Leave it out, or pass it when you learn new data."
            if "reroute" in commands_using(key):
                text = "null" if value is None else value
                advice = f"To change it, run: {cfr_command('reroute', '--set', f'{key}={text}')}"
            raise SettingsError(
                f"{key}: every domain was already learned, so there is no new release to keep "
                f"this setting. {advice}"
            )

    def for_new_agent(self, has_gpu: Callable[[], bool]) -> Settings:
        """The defaults that a first `learn` leaves with the agent."""
        values = dict(self.config)
        if "preset" not in values:
            spec = with_values(ANY_METHOD, values | self.overrides).spec
            preset = read_config(spec.presets[has_gpu()])
            values = preset | without_presets_model(values, preset)
        lasting = self.lasting
        if lasting.get("method", values["method"]) != values["method"] and "preset" in self.config:
            raise SettingsError(f"method: preset {values['preset']} is for {values['method']}.")
        values |= without_presets_model(lasting, values)
        off = {} if with_values(ANY_METHOD, values).spec.has_heads else WITHOUT_HEADS
        return with_values(Settings(), off | values)

    def sets(self, key: str, domain: str) -> bool:
        """Whether this call's overrides give a setting, for all domains or for this one."""
        return not self.overrides.keys().isdisjoint((key, f"domains.{domain}.{key}"))

    def resolve(self, defaults: Settings, *, new: bool = False) -> tuple[Settings, Settings]:
        """Return the settings of this call, and the agent's defaults after it."""
        self._refuse_unused_by(defaults)
        config = {} if new else self.config
        if not new:
            self._refuse_changes(defaults, config)
        settings = with_unfixed(defaults, config | self.overrides)
        if not settings.spec.has_heads:
            _refuse_heads(settings)
        return settings, with_unfixed(defaults, self.lasting)

    def _refuse_changes(self, agent: Settings, config: dict[str, Any]) -> None:
        """Refuse another value for a setting that the agent's first release fixed."""
        asked = config | self.overrides
        if "backbone.model" in config:
            asked = config | without_presets_model(self.overrides, config)
        asked = {key: value for key, value in asked.items() if key.startswith(fixed_keys(agent))}
        fixed = dict(flatten(agent.model_dump()))
        wanted = dict(flatten(with_values(ANY_METHOD, asked).model_dump()))
        for key in ("backbone.model", *_EMBEDDERS):
            if wanted[key] and (folder := Path(wanted[key]).expanduser()).is_dir():
                wanted[key] = str(folder.resolve())
        for key in asked:
            is_branch = key.endswith("revision") and len(wanted[key] or "") != 40
            # A config file is written for a first `learn`: its nulls and branches are left open.
            is_open = key not in self.overrides and (wanted[key] is None or is_branch)
            if wanted[key] != fixed[key] and not is_open:
                has, wants = ("null" if v is None else v for v in (fixed[key], wanted[key]))
                raise SettingsError(
                    f"{key}: this agent uses {has}, and an agent keeps the models that it began "
                    "with. To learn its domains again into another agent, run: "
                    + cfr_command("upgrade", "--to", "NEW_AGENT", "--set", f"{key}={wants}")
                )

    def _refuse_unused_by(self, agent: Settings) -> None:
        for key in self.overrides:
            if plain_key(key).startswith(UNUSED_BY_METHOD.get(agent.method, ())):
                raise SettingsError(
                    f"{key}: this agent's method is {agent.method}, which does not use this "
                    "setting. Leave it out."
                )

    def for_domain(self, settings: Settings, name: str) -> Settings:
        """Apply `domains.NAME.*`. A plain key that this call sets wins over a stored one."""
        own = {}
        for full, value in settings.domains.items():
            domain, _, key = full.partition(".")
            stored_loses = key in self.overrides and f"domains.{full}" not in self.overrides
            if domain == name and not stored_loses and not key.startswith("router."):
                own[key] = value
        return with_values(settings, own)

    def scoring(self, name: str) -> dict[str, Any]:
        """The `scorer` and `tolerance` that this call itself gives for a domain."""
        return {
            field: values[key]
            for values in (self.config, self.overrides)
            for field in ("scorer", "tolerance")
            for key in (f"data.{field}", f"domains.{name}.data.{field}")
            if key in values
        }

    def teacher(self, stored: TeacherSettings | None) -> TeacherSettings:
        """The teacher's settings for this call. A call adds to the agent's bars, and lifts none."""
        stored = stored or TeacherSettings()
        values = self.config | self.overrides
        asked = {key: value for key, value in values.items() if key.startswith("teacher.")}
        own = with_values(ANY_METHOD.model_copy(update={"teacher": stored}), asked).teacher
        return own.model_copy(update={"barred": (*dict.fromkeys(stored.barred + own.barred),)})

    def refuse_without_teacher(self, url: str | None) -> None:
        """For a call that keeps no setting, where `teacher.*` alone would have no effect."""
        if url is None and (keys := [key for key in self.overrides if key.startswith("teacher.")]):
            raise SettingsError(f"{keys[0]}: there is no teacher. Pass --teacher URL with it.")

    def refuse_other_domains(self, names: Collection[str]) -> None:
        for key in self.overrides:
            if key.startswith("domains.") and key.split(".")[1] not in names:
                raise SettingsError(f"{key}: the domains here are {', '.join(names)}.")


def fixed_keys(settings: Settings) -> tuple[str, ...]:
    """How the keys begin that an agent's first release fixes."""
    return "method", "backbone.", *_EMBEDDERS, *settings.spec.fixed


def with_unfixed(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Apply these values, but for those that the agent's first release fixed."""
    fixed = fixed_keys(settings)
    return with_values(settings, {k: v for k, v in values.items() if not k.startswith(fixed)})


def _refuse_heads(settings: Settings) -> None:
    values = dict(flatten(settings.model_dump()))
    for key, value in values.items():
        own = plain_key(key)
        if own != "train.min_steps" and value != WITHOUT_HEADS.get(own, value):
            raise SettingsError(f"{key}: {settings.spec.title} takes only {WITHOUT_HEADS[own]}.")
