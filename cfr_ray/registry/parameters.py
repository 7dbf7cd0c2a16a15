"""Which settings applied to a run, and so are its parameters in MLflow."""

from collections.abc import Sequence
from typing import Any

from cfr_ray.config.lifetimes import UNUSED_BY_METHOD, plain_key
from cfr_ray.config.settings import Settings
from cfr_ray.config.values import flatten
from cfr_ray.registry.manifest import Manifest
from cfr_ray.registry.run_data import RunData
from cfr_ray.registry.summaries import shown_values

_TO_READ = ("data.", "encode.")
_TO_TRAIN = ("backbone.", "expert.", "lear.", "train.", "cluster.")
_ONLY_FOR_IMAGES = (
    "backbone.image_size",
    "backbone.tiling",
    "backbone.pad_images",
    "expert.projector",
    "train.projector_learning_rate",
)
_ONLY_FOR_ROUTER = {
    "ridge": ("router.ridge", "router.view"),
    "gaussian": ("router.shrinkage", "router.own_share", "router.small_domain_bonus"),
}


def release_parameters(
    manifest: Manifest, data: Sequence[RunData], *, trained: bool
) -> dict[str, Any]:
    """Return the settings that shaped a release. So a head has no learning rate."""
    used = ["method", "backbone.model", "backbone.revision", "router.", "review."]
    if manifest.uses_backbone:
        used += ["backbone."]
    if any(domain.is_trained and not domain.by_head for domain in manifest.domains):
        used += ["generate.max_tokens"]
    if data:
        used += [*_TO_READ, "expert.kind"]
    if manifest.change.startswith("extend "):
        used += ["train.corrections"]
    if trained and data:  # A merge with no data gives weights, but takes no step.
        used += _TO_TRAIN
    return _values(manifest.settings, data, tuple(used))


def comparison_parameters(settings: Settings, data: Sequence[RunData]) -> dict[str, Any]:
    """Return the settings that shaped a comparison."""
    used = ("method", "router.", "generate.max_tokens", *_TO_READ, *_TO_TRAIN)
    return _values(settings, data, used)


def _values(settings: Settings, data: Sequence[RunData], used: tuple[str, ...]) -> dict[str, Any]:
    """Return the values whose keys start as one of `used`, but for those unset or of no effect."""
    unused, kind = [*UNUSED_BY_METHOD.get(settings.method, ())], settings.router.kind
    if kind in _ONLY_FOR_ROUTER:
        unused += [key for other, keys in _ONLY_FOR_ROUTER.items() if other != kind for key in keys]
    if data and not any(each.has_images for each in data):
        unused += _ONLY_FOR_IMAGES
    if not settings.router.image_embedder:
        unused += ["router.image_embedder"]

    def applies(key: str) -> bool:
        plain = plain_key(key)
        is_read = any(key.startswith(f"domains.{each.domain}.") for each in data)
        if key != plain and not (is_read or plain.startswith("router.")):
            return False  # It is for learning another domain.
        return plain.startswith(used) and not plain.startswith(tuple(unused))

    keys = [key for key, _ in flatten(settings.model_dump()) if applies(key)]
    values = shown_values(settings, keys)
    return {key: value for key, value in values.items() if value not in (None, [], {})}
