"""Which experts vLLM 0.36 loads and applies in full, by its source. Loads no weights."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.data.weights import Files
from cfr_ray.errors import InputError
from cfr_ray.models.hub import pretrained
from cfr_ray.models.peft_files import (
    CONFIG_FILE,
    PREFIX,
    WEIGHTS_FILE,
    has_projector_lora,
    in_projector,
    weight_names,
)

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that `--max-lora-rank` takes."""
_LAYER = r"\.layers\.\d+\.(self_attn\.([qkvo]|qkv)_proj|mlp\.(gate|up|down|gate_up)_proj)"
_OPTIONS = ("use_dora", "lora_bias", "layer_replication", "use_bdlora", "use_qalora")
_PLAIN_STARTS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_WITHOUT_VLLM = "Serve it without --upstream"


@dataclass(frozen=True)
class _Names:
    """Patterns for the modules, by transformers' names, that vLLM has a LoRA layer for."""

    decoder: str
    projector: str | None = None


_TEXT_ONLY = _Names("model")
_IDEFICS = _Names(r"model\.text_model", r"model\.connector\.modality_projection\.proj")
_LLAVA = _Names(r"model\.language_model", r"model\.multi_modal_projector\.linear_[12]")
_WITH_IMAGES = {
    "llava": _LLAVA,
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    # vLLM runs transformers' InternVL as InternS1, whose projector has no LoRA layers.
    "internvl": _Names(r"model\.language_model"),
    "gemma3": _Names(r"model\.language_model"),
    "llava_next": _LLAVA,
    "mistral3": _Names(_LLAVA.decoder, rf"({_LLAVA.projector}|.*patch_merger\.merging_layer)"),
    "qwen2_5_vl": _Names(_LLAVA.decoder, r"model\.visual\.merger\.mlp\.[02]"),
    "qwen3_vl": _Names(_LLAVA.decoder, r"model\.visual\.merger\.linear_fc[12]"),
}


class VllmSupport:
    """Making one raises InputError for a method whose experts are not LoRAs."""

    def __init__(self, settings: Settings) -> None:
        if settings.method != "cf-router":
            raise InputError(
                f"vLLM cannot run {settings.spec.title}: it takes only CF-Router's LoRA experts. "
                f"{_WITHOUT_VLLM}."
            )
        self._backbone = settings.backbone

    @property
    def takes_projector_lora(self) -> bool:
        return bool(self._names and self._names.projector)

    def refusal(self, files: Files) -> str | None:
        """Why vLLM would refuse this expert or leave part of it out, and what to do about it."""
        if not {CONFIG_FILE, WEIGHTS_FILE} <= files.keys():
            return f"it is no LoRA adapter. {_WITHOUT_VLLM}."
        return self._for_options(json.loads(files[CONFIG_FILE])) or self._for_weights(files)

    def _for_options(self, config: dict[str, Any]) -> str | None:
        if config.get("modules_to_save"):
            projector = "lora" if self.takes_projector_lora else "false"
            return (
                "it has a whole projector of its own (modules_to_save), which vLLM refuses. "
                + _learn_again(f"expert.projector={projector}")
            )
        if config.get("alora_invocation_tokens"):
            return "it is an activated LoRA, which vLLM refuses. " + _learn_again(
                "expert.scope=all"
            )
        if config["r"] > RANKS[-1]:
            return f"its rank is {config['r']}, and vLLM takes up to {RANKS[-1]}. " + _learn_again(
                f"expert.rank={RANKS[-1]}"
            )
        start = config.get("init_lora_weights")
        refused = {option: bool(config.get(option)) for option in _OPTIONS} | {
            "bias": config.get("bias", "none") != "none",
            "task_type": config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS"),
            "init_lora_weights": isinstance(start, str) and start.lower() not in _PLAIN_STARTS,
        }
        if used := [f"{option}={config[option]}" for option, found in refused.items() if found]:
            return (
                f"its {CONFIG_FILE} has {', '.join(used)}, which vLLM refuses. Save it as a plain "
                "LoRA with PEFT, and enrol that with --adapter and --replace."
            )
        return None

    def _for_weights(self, files: Files) -> str | None:
        if (names := self._names) is None:
            return (
                f"where vLLM puts a LoRA's weights in {self._config.model_type} models is not "
                f"known here, only in {', '.join(sorted(_WITH_IMAGES))}. {_WITHOUT_VLLM}."
            )
        if has_projector_lora(files) and not names.projector:
            return (
                f"it has a LoRA on the projector, which vLLM does not apply in "
                f"{self._config.model_type} models. " + _learn_again("expert.projector=false")
            )
        for key in weight_names(files):
            module = names.projector if in_projector(key) else names.decoder + _LAYER
            if not (
                module and re.fullmatch(rf"{re.escape(PREFIX)}{module}\.lora_[AB]\.weight", key)
            ):
                return f"vLLM is not known to have a LoRA layer for {key}. {_WITHOUT_VLLM}."
        return None

    @property
    def _names(self) -> _Names | None:
        sees = hasattr(self._config, "vision_config")
        return _WITH_IMAGES.get(self._config.model_type) if sees else _TEXT_ONLY

    @cached_property
    def _config(self) -> Any:
        import transformers

        return pretrained(transformers.AutoConfig, self._backbone)


def _learn_again(setting: str) -> str:
    return f"Learn its domain again with --replace --set {setting}."
