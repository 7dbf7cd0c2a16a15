"""What differs between backbone families. The defaults suit a model that has no file of its own."""

from importlib import import_module
from typing import Any

from cfr_ray.errors import SettingsError

FAMILIES = {
    "idefics3": "smolvlm:SmolVlm",
    "smolvlm": "smolvlm:SmolVlm",
    "internvl": "internvl:InternVl",
    "llava": "llava:Llava",
}
"""From a config's `model_type` to a module in this package, and its class."""


class Family:
    projectors: tuple[str, ...] = ("multi_modal_projector", "connector")
    """The names that the module between the vision tower and the language model may have."""
    tiling_switches: tuple[str, ...] = ("do_image_splitting", "crop_to_patches")
    """The image processor's options that cut a large image into tiles."""

    own_code_names: tuple[tuple[str, str], ...] = ()
    """How the authors' own code names modules, as prefixes, each with transformers' name."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def is_projector(self, module_name: str) -> bool:
        return module_name.rpartition(".")[2] in self.projectors

    def image_options(self, processor: Any, settings: Any) -> dict[str, Any]:
        """What to call the processor with, under these `backbone.*` settings."""
        images = processor.image_processor
        switches = {s: settings.tiling for s in self.tiling_switches if hasattr(images, s)}
        return switches | self.size_options(processor, settings)

    def size_options(self, processor: Any, settings: Any) -> dict[str, Any]:
        """Most vision towers take one size only."""
        size, own = settings.image_size, self.config.vision_config
        if size and own.image_size not in (size, [size, size], (size, size)):
            raise SettingsError(
                f"backbone.image_size: {settings.model} takes {own.image_size} px only."
            )
        return {}


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        return Family(config)
    module, _, name = FAMILIES[config.model_type].partition(":")
    family: Family = getattr(import_module(f"cfr_ray.models.{module}"), name)(config)
    return family
