"""What the driver must know of the backbone. An encoder finds it out, since it has the device."""

from dataclasses import dataclass

from cfr_ray.config.settings import Settings
from cfr_ray.methods.base import Resolution
from cfr_ray.models.memory import Footprint
from cfr_ray.runtime.executor import Executor
from cfr_ray.runtime.loaded_model import LoadedModel


@dataclass(frozen=True)
class BackboneFacts:
    notice: str | None
    """What a user should know of how it is run."""
    image_bytes: int
    """The most that one encoded image takes in the cache."""
    footprint: Footprint | None
    resolution: Resolution | None


def describe_backbone(executor: Executor, settings: Settings, *, images: bool) -> BackboneFacts:
    """No weights are loaded."""
    facts: BackboneFacts
    (facts,) = executor.stream(settings, [_Describe(images)])
    return facts


@dataclass(frozen=True)
class _Describe:
    images: bool

    def run(self, model: LoadedModel) -> BackboneFacts:
        method = model.method
        image_bytes = method.image_bytes(model.device) if self.images else 0
        resolution = method.resolution if self.images else None
        return BackboneFacts(method.notice, image_bytes, method.footprint(model.device), resolution)
