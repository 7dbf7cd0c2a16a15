"""Reading `--config`: a preset or a YAML file."""

import os
from importlib import resources
from typing import Any

import yaml

from cfr_ray.config.settings import Settings
from cfr_ray.config.values import flatten, with_implied
from cfr_ray.errors import SettingsError

Config = str | os.PathLike[str] | Settings | None
"""A preset's name, a YAML file, or settings of which only the fields given count."""

_PRESETS = resources.files("cfr_ray.config") / "presets"
_MAX_CONFIG_BYTES = 2**20


def preset_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _PRESETS.iterdir())


def without_presets_model(values: dict[str, Any], preset: dict[str, Any]) -> dict[str, Any]:
    """A preset's image size and revision are its own model's, so another model drops them."""
    if values.get("backbone.model", preset["backbone.model"]) == preset["backbone.model"]:
        return values
    return {"backbone.image_size": None, "backbone.revision": None} | values


def read_config(config: Config) -> dict[str, Any]:
    if config is None:
        return {}
    if isinstance(config, Settings):
        return with_implied(dict(flatten(config.model_dump(exclude_unset=True))))
    name = os.fspath(config)
    if name in preset_names():
        # A preset's file names its own preset, so its path or a copy of it means the same.
        preset = yaml.safe_load((_PRESETS / f"{name}.yaml").read_bytes())
        return with_implied(dict(flatten(preset)))
    try:
        with open(name, "rb") as file:
            text = file.read(_MAX_CONFIG_BYTES + 1)
        if len(text) > _MAX_CONFIG_BYTES or any(
            isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)
        ):
            raise SettingsError(f"{name}: a config file is under 1 MiB, and has no YAML aliases.")
        loaded = yaml.safe_load(text) or {}
    except OSError as error:
        raise SettingsError(
            f"{name}: neither a preset ({', '.join(preset_names())}) nor a readable file "
            f"({error.strerror})."
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingsError(f"{name}: not valid YAML: {error}") from None
    if not isinstance(loaded, dict):
        raise SettingsError(f"{name}: expected settings, such as `train: {{epochs: 2}}`.")
    values = with_implied(dict(flatten(loaded)))
    if "preset" not in values:
        return values
    if values["preset"] not in preset_names():
        raise SettingsError(f"{name}: preset must be one of {', '.join(preset_names())}.")
    preset = read_config(values["preset"])
    return preset | without_presets_model(values, preset)
