"""LEAR: two ViT branches and a light expert per domain, for image classification."""

from typing import Any

from cfr_ray.config.plugins import MethodSpec


def _load(settings: Any) -> Any:
    from cfr_ray.methods.lear.method import Lear

    return Lear(settings)


SPEC = MethodSpec(
    "LEAR",
    _load,
    presets=("cpu-lear", "gpu-lear"),
    views=frozenset({"image"}),
    fixed=("lear.isolate", "lear.blocks", "lear.width", "lear.pooling", "lear.taps"),
    classifies=True,
    sequential=True,
)
