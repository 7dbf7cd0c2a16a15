"""What differs between backbone families. The defaults suit a Llama, alone or after a ViT."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from cfr_ray.errors import SettingsError
from cfr_ray.models.peft_files import PROJECTORS

FAMILIES = {
    "gemma": "gemma:Gemma",
    "gemma3": "gemma3:Gemma3",
    "gemma3_text": "gemma:Gemma",
    "idefics3": "smolvlm:SmolVlm",
    "internvl": "internvl:InternVl",
    "llama": "llama:Llama",
    "llava": "llava:Llava",
    "llava_next": "llava_next:LlavaNext",
    "mistral3": "mistral3:Mistral3",
    "qwen2_5_vl": "qwen2_5_vl:Qwen25Vl",
    "qwen3": "qwen3:Qwen3",
    "qwen3_5": "qwen3_5:Qwen35",
    "qwen3_5_moe": "qwen3_5:Qwen35",
    "qwen3_5_text": "qwen3:Qwen3",
    "qwen3_moe": "qwen3:Qwen3",
    "qwen3_vl": "qwen3_vl:Qwen3Vl",
    "smolvlm": "smolvlm2:SmolVlm2",
}
"""From a config's `model_type` to a module in this package, and its class."""
DECODERS = {
    *("cohere2", "gemma", "gemma3_text", "granite", "llama", "ministral3", "mistral", "mixtral"),
    *(
        "olmo2",
        "phi3",
        "qwen2",
        "qwen2_5_vl_text",
        "qwen3",
        "qwen3_moe",
        "qwen3_vl_text",
        "smollm3",
    ),
}
"""The language models that are tested with our attention. The others take the general path."""

Seen = dict[str, Tensor]
"""What the frozen tower made of an image: the `patches` that the projector reads, and whatever
else the family needs in order to place them."""


class Family:
    projectors: tuple[str, ...] = PROJECTORS
    """The names that the module between the vision tower and the language model may have."""
    tiling_switches: tuple[str, ...] = ("do_image_splitting", "crop_to_patches")
    """The image processor's options that cut a large image into tiles."""
    own_code_names: tuple[tuple[str, str], ...] = ()
    """How the authors' own code names modules, as prefixes, each with transformers' name."""
    template_options: Mapping[str, Any] = {}
    """Variables for the chat template."""
    sizes_vary = False
    """Whether an image's tokens depend on its size, even without tiling."""
    image_margin = ""
    """Text that the processor puts on both sides of an image, and which joins that around it."""
    attends_within_images = False
    """Whether an image's tokens see its later ones too."""
    position_axes = 1

    def __init__(self, config: Any) -> None:
        self.config = config

    @property
    def runs_apart(self) -> bool:
        """Whether tower, projector and language model are run one by one, as speed needs."""
        text, is_known = self.config.get_text_config(), self.config.model_type in FAMILIES
        is_plain = text.model_type in DECODERS and not getattr(text, "attn_logit_softcapping", None)
        return is_plain and (is_known or text is self.config)

    def is_projector(self, module_name: str) -> bool:
        return module_name.rpartition(".")[2] in self.projectors

    def processor_class(self, usual: Any) -> Any:
        """Without its part for video, which alone would need torchvision."""
        if "video_processor" not in (parts := usual.get_attributes()):
            return usual
        parts.remove("video_processor")
        return type(usual.__name__, (usual,), {"get_attributes": staticmethod(parts.copy)})

    def image_options(self, processor: Any, settings: Any) -> dict[str, Any]:
        """What to call the processor with, under these `backbone.*` settings."""
        images = processor.image_processor
        switches = {s: settings.tiling for s in self.tiling_switches if hasattr(images, s)}
        return switches | self.size_options(processor, settings)

    def size_options(self, processor: Any, settings: Any) -> dict[str, Any]:
        """Most vision towers take one size only."""
        size, own = settings.image_size, getattr(self.config.vision_config, "image_size", None)
        if size and own not in (size, [size, size], (size, size)):
            takes = f"{own} px only" if own else "the sizes that its own processor chooses"
            raise SettingsError(f"backbone.image_size: {settings.model} takes {takes}.")
        return {}

    def patches(self, inputs: Mapping[str, Tensor]) -> int:
        """How many the tower makes of one image's inputs."""
        size = getattr(self.config.vision_config, "patch_size", 16)
        side: int = size if isinstance(size, int) else size[0]
        return inputs["pixel_values"].numel() // (3 * side**2)

    def numbers(self, inputs: Mapping[str, Tensor]) -> int:
        """How many its `Seen` holds, at most."""
        return self.patches(inputs) * int(self.config.vision_config.hidden_size)

    def see(self, model: Any, projector: str, images: Sequence[Mapping[str, Tensor]]) -> list[Seen]:
        """Run the tower. Each model picks layers in its own way, so catch the projector's input.

        The projector must not run: under ZeRO-3, that would wait for the other workers.
        """
        by_shape, seen = defaultdict(list), dict[int, Seen]()
        for index, image in enumerate(images):
            by_shape[image["pixel_values"].shape].append(index)

        def stop(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            parts = zip(indices, arguments[0].chunk(len(indices)), strict=True)
            seen.update((index, {"patches": part}) for index, part in parts)
            raise _AtTheProjector

        with model.get_submodule(projector).register_forward_pre_hook(stop, prepend=True):
            for indices in by_shape.values():
                with suppress(_AtTheProjector):
                    model.base_model.get_image_features(**joined([images[i] for i in indices]))
        return [seen[index] for index in range(len(images))]

    def project(self, projector: nn.Module, images: Sequence[Seen]) -> Tensor:
        """The embeddings of these images' tokens, in order."""
        projected: Tensor = projector(joined(images)["patches"])
        return projected

    def positions(self, is_image: Tensor, images: Sequence[Seen]) -> Tensor:
        """[tokens, axes] for one row, where `position_axes` is over 1."""
        raise NotImplementedError

    def logits(self, raw: Tensor) -> Tensor:
        text = self.config.get_text_config()
        if divisor := getattr(text, "logits_scaling", None):  # Granite
            return raw / divisor
        return raw * factor if (factor := getattr(text, "logit_scale", None)) else raw  # Cohere


class _AtTheProjector(Exception):
    pass


def joined(images: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {key: torch.cat([image[key] for image in images]) for key in images[0]}


def family_of(config: Any) -> Family:
    if config.model_type not in FAMILIES:
        return Family(config)
    module, _, name = FAMILIES[config.model_type].partition(":")
    family: Family = getattr(import_module(f"{__package__}.{module}"), name)(config)
    return family
