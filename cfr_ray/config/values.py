"""Settings as values by dotted key, such as `train.epochs`."""

import copy
import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pydantic import ValidationError

from cfr_ray.config.lifetimes import (
    plain_key,
)
from cfr_ray.config.settings import ColumnRole, RouterSettings, Settings
from cfr_ray.errors import SettingsError

ANY_METHOD = Settings(router=RouterSettings(reject_rate=0))
"""Settings that are valid under every method, on which single values are checked."""


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and prefix.count(".") < 4:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def with_implied(values: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that follow from others, unless they are set beside them.

    `train.epochs` turns `train.min_steps` off, and several labels are scored by F1.
    """
    implied: dict[str, Any] = {}
    for key, value in values.items():
        if key.endswith("train.epochs"):
            implied[f"{key.removesuffix('epochs')}min_steps"] = 0
        elif key.endswith("data.lists") and value == "labels":
            implied[f"{key.removesuffix('lists')}scorer"] = "f1"
    return implied | values


def with_values(settings: Settings, values: Mapping[str, Any]) -> Settings:
    tree = copy.deepcopy(settings.model_dump())
    known = [*dict(flatten(Settings().model_dump()))]
    known += [f"data.columns.{role}" for role in get_args(ColumnRole)]
    for key, value in values.items():
        if key == "preset":
            continue
        if (own := plain_key(key)) != key:
            checked = dict(flatten(with_values(ANY_METHOD, {own: value}).model_dump()))
            tree["domains"][key.removeprefix("domains.")] = checked.get(own, value)
            continue
        if key not in known and not key.startswith("data.roles."):
            close = difflib.get_close_matches(key, known, 1)
            close = [f"{key}.SPEAKER=user"] if key == "data.roles" else close
            hint = f"Did you mean {close[0]}?" if close else "docs/settings.md lists them."
            raise SettingsError(f"{key}: no such setting. {hint}")
        *sections, leaf = key.split(".", 2)
        branch = tree
        for section in sections:
            branch = branch[section]
        branch[leaf] = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        return Settings.model_validate(tree)
    except ValidationError as error:
        lines = [
            f"{'.'.join(map(str, each['loc']))}: {message}, not {each['input']!r:.80}."
            if each["loc"]
            else f"{message}."
            for each in error.errors()
            for message in [each["msg"].removeprefix("Value error, ")]
        ]
        raise SettingsError("\n".join(lines)) from None
