"""CF-Router's experts: a LoRA adapter for each domain on a frozen chat model."""

from typing import Any

from cfr_ray.config.plugins import MethodSpec


def _load(settings: Any) -> Any:
    from cfr_ray.methods.lora.method import LoraMethod

    return LoraMethod(settings)


SPEC = MethodSpec("CF-Router", _load, has_heads=True)
