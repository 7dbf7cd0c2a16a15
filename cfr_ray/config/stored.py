"""Reading settings that another version stored, so that they mean what they meant then.

Each setting has a first value, which holds for a release that does not name it. `first_values.json`
has those of the first release, and a new setting adds its own to `_ADDED`. None ever changes,
whatever becomes of the default.
"""

import json
from collections.abc import Mapping
from importlib import resources
from typing import Any, get_args

from cfr_ray.config.settings import ColumnRole, Settings

_ADDED: dict[str, dict[str, Any]] = {
    "backbone": {"quantize": None, "pad_images": False, "system": None},
    "data": {"ignore": [], "template": None, "roles": {}, "lists": "auto", "option_number": "auto"},
    "generate": {"cache_tokens": None, "prefill_tokens": None},
    "serve": {
        "hosts": [],
        "origins": [],
        "body_seconds": 10.0,
        "upstream": None,
        "upstream_dir": None,
        "log": None,
        "log_days": 30.0,
        "log_gb": 10.0,
        "canary": 0.0,
    },
    "expert": {"kind": "lora", "closed": False},
    "train": {"min_steps": 0, "validation": 0.0, "start": "fresh", "corrections": 100},
    "router": {
        "text_embedder": None,
        "text_embedder_revision": None,
        "image_embedder": None,
        "image_embedder_revision": None,
        "image_embedder_size": 224,
        "fallback": None,
    },
}
FIRST_VALUES = json.loads((resources.files("cfr_ray.config") / "first_values.json").read_bytes())
FIRST_VALUES |= {name: FIRST_VALUES[name] | added for name, added in _ADDED.items()}
WITHOUT_HEADS = {
    f"{name}.{key}": value
    for name in ("expert", "train", "router")
    for key, value in _ADDED[name].items()
    if key not in ("fallback", "corrections")
}
"""What a method has in place of the defaults, unless its spec says `has_heads`."""
_SHAPE_AN_EXPERT = ("expert", "lear", "train")
# These decide how a training runs, not what it learns.
_OPERATIONAL = {
    "train.workers",
    "train.deepspeed",
    "train.zero_stage",
    "train.micro_batch_size",
    "train.gradient_checkpointing",
    "train.checkpoint_minutes",
}


def known_settings(stored: Mapping[str, Any], unknown: set[str]) -> dict[str, Any]:
    """Every setting that this version has. The dotted keys of the others go into `unknown`."""
    unknown.update(stored.keys() - FIRST_VALUES.keys())
    domains = {}
    for key, value in stored.get("domains", {}).items():
        if _is_setting(key.partition(".")[2]):
            domains[key] = value
        else:
            unknown.add(f"domains.{key}")
    sections = {
        name: known_section(name, stored.get(name, {}), unknown)
        for name in FIRST_VALUES.keys() - {"method", "domains"}
    }
    return sections | {"method": stored["method"], "domains": domains}


def known_section(name: str, stored: Mapping[str, Any], unknown: set[str]) -> dict[str, Any]:
    """The same for one section, such as `router`."""

    def known(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        others = {key for key in values if not _is_setting(f"{prefix}.{key}")}
        unknown.update(f"{prefix}.{key}" for key in others)
        return {
            key: known(value, f"{prefix}.{key}") if isinstance(value, dict) else value
            for key, value in values.items()
            if key not in others
        }

    return dict(FIRST_VALUES[name]) | known(stored, name)


def to_store(name: str, section: Any) -> Any:
    """A section without the added settings that it leaves alone: the first release refuses them."""
    if not (added := _ADDED.get(name)):
        return section
    return {key: value for key, value in section.items() if key not in added or value != added[key]}


def expert_recipe(settings: Settings) -> dict[str, Any]:
    """The settings that shape an expert, where they differ from their first values.

    So neither a new setting nor a new default changes a stored fingerprint.
    """
    recipe = {}
    for name in _SHAPE_AN_EXPERT:
        values = getattr(settings, name).model_dump()
        if changed := {k: v for k, v in values.items() if v != FIRST_VALUES[name][k]}:
            recipe[name] = {k: v for k, v in changed.items() if f"{name}.{k}" not in _OPERATIONAL}
    return recipe


def _is_setting(key: str) -> bool:
    if key.startswith("data.columns."):
        return key.removeprefix("data.columns.") in get_args(ColumnRole)
    section, _, name = key.partition(".")
    return name in FIRST_VALUES.get(section, ()) or key.startswith("data.roles.")
