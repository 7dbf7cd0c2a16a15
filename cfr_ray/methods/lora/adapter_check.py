"""Whether a PEFT adapter from elsewhere fits the backbone. Loads no weights of the backbone."""

import json

import safetensors.torch
import torch
from safetensors import SafetensorError

from cfr_ray.data.weights import Files
from cfr_ray.errors import InputError
from cfr_ray.methods.lora.experts import CONFIG_FILE, CUE_KEY, PREFIX, WEIGHTS_FILE
from cfr_ray.models.prompts import Prompter

# PEFT options under which the update is something other than scale * B @ A.
_VARIANTS = (
    "use_dora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_qalora",
)
_REWRITE_THE_BACKBONE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def check_adapter(files: Files, prompter: Prompter) -> None:
    def refuse(reason: str) -> InputError:
        return InputError(f"--adapter does not fit {prompter.settings.model}: {reason}.")

    try:
        config = dict(json.loads(files[CONFIG_FILE]))
        tensors = safetensors.torch.load(files[WEIGHTS_FILE])
        rank, _ = int(config["r"]), float(config["lora_alpha"])
    except (ValueError, TypeError, KeyError, SafetensorError) as error:
        raise refuse(f"it is not a readable LoRA adapter ({error!r})") from None
    if config.get("peft_type") != "LORA" or not tensors:
        raise refuse("it is not a LoRA adapter")
    if used := [option for option in _VARIANTS if config.get(option)]:
        raise refuse(f"it uses {', '.join(used)}, and only plain LoRA is served")
    if str(config.get("init_lora_weights")).startswith(_REWRITE_THE_BACKBONE):
        raise refuse("it was trained on altered base weights. Convert it to plain LoRA with PEFT")
    cue = config.get(CUE_KEY)
    if cue and (cue != prompter.cue or any(".lora_" not in key for key in tensors)):
        raise refuse(f"an activated LoRA needs {CUE_KEY} {prompter.cue}, and no projector")
    shapes = _shapes(prompter, rank)
    for key, tensor in tensors.items():
        name = key.removeprefix(PREFIX)
        if name not in shapes:
            raise refuse(f"{name} is in neither the language model's LoRA nor the projector")
        if tuple(tensor.shape) != shapes[name]:
            raise refuse(f"{name} has shape {tuple(tensor.shape)}, not {shapes[name]}")
        if not tensor.isfinite().all():
            raise refuse(f"{name} is not finite")
        if not {key.replace(".lora_A.", ".lora_B."), key.replace(".lora_B.", ".lora_A.")} <= set(
            tensors
        ):
            raise refuse(f"{name} lacks its other half")


def _shapes(prompter: Prompter, rank: int) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        model = prompter.model_class.from_config(prompter.config)
    decoder = set(model.get_decoder().modules())
    shapes: dict[str, tuple[int, ...]] = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module in decoder:
            shapes[f"{name}.lora_A.weight"] = (rank, module.in_features)
            shapes[f"{name}.lora_B.weight"] = (module.out_features, rank)
        elif prompter.family.is_projector(name):
            shapes |= {key: tuple(p.shape) for key, p in module.named_parameters(name)}
    return shapes
