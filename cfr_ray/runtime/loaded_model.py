"""A process's tokeniser, embedders and backbone, each loaded on first use and then kept."""

import gc
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cfr_ray.config.settings import Settings
from cfr_ray.errors import CfrError
from cfr_ray.inference.engine import Engine
from cfr_ray.methods.base import Method, load_method

if TYPE_CHECKING:
    import torch

    from cfr_ray.models.embedders import Embedders
    from cfr_ray.runtime.executor import Result, Work

# Changing one of these needs no new load.
_NOT_OF_THE_MODEL: dict[str, Any] = {
    **dict.fromkeys(
        ["train", "data", "router", "review", "serve", "cluster", "cache", "domains"], True
    ),
    "generate": {"max_tokens"},
    "expert": {"kind", "closed"},
}


class LoadedModel:
    def __init__(self, settings: Settings, device: "torch.device") -> None:
        self._settings, self.device = settings, device

    @classmethod
    def reusing(
        cls, earlier: "LoadedModel | None", settings: Settings, device: "torch.device"
    ) -> "LoadedModel":
        if earlier and (earlier.device, _key(earlier._settings)) == (device, _key(settings)):
            return earlier
        if earlier:
            earlier._unload()
        return cls(settings, device)

    @cached_property
    def method(self) -> Method:
        return load_method(self._settings)

    @cached_property
    def engine(self) -> Engine:
        generate = self._settings.generate
        return Engine(lambda: self.method.runner(self.device), generate, self.embedders)

    @cached_property
    def embedders(self) -> "Embedders":
        from cfr_ray.models.embedders import Embedders

        return Embedders(self._settings.router, self.device)

    def run(self, work: "Work[Result]") -> "Result":
        try:
            return work.run(self)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            raise CfrError(
                "Out of memory. Lower encode.batch_size, generate.batch_size or "
                f"generate.max_experts. ({error})"
            ) from None

    def free_gpu(self) -> None:
        """Give the GPU's memory back. On a CPU, the weights stay."""
        if self.device.type == "cuda":
            self._unload()

    def _unload(self) -> None:
        for name in ("engine", "embedders"):
            vars(self).pop(name, None)
        gc.collect()  # An engine has reference cycles, and our processes rarely collect them.
        if self.device.type == "cuda":
            import torch

            torch.cuda.empty_cache()


def _key(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(exclude=_NOT_OF_THE_MODEL) | settings.router.embedders
