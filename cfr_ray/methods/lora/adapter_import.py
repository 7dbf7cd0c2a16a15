"""Checking a PEFT adapter from elsewhere, and renaming its weights. No backbone is loaded."""

import io
import json
import pickle
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from cfr_ray.data.weights import Files
from cfr_ray.errors import InputError
from cfr_ray.methods.lora.experts import CUE_KEY, layer_pattern
from cfr_ray.models.backbone import linear_layers
from cfr_ray.models.peft_files import CONFIG_FILE, PREFIX, WEIGHTS_FILE, in_projector
from cfr_ray.models.prompts.prompter import Prompter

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


class _UnfitError(Exception):
    pass


def import_adapter(files: Files, prompter: Prompter) -> tuple[Files, list[str]]:
    """An adapter that needs no change keeps its bytes."""
    with torch.device("meta"):
        model = prompter.model_class.from_config(prompter.config)
    try:
        config, stored = _read(files)
        tensors = _renamed(stored, model, prompter)
        _check_options(config, tensors, prompter)
        _check_weights(tensors, _shapes(model, prompter, config["r"]))
    except _UnfitError as error:
        raise InputError(f"--adapter does not fit {prompter.settings.model}: {error}.") from None
    warnings = _other_base(config, prompter.settings.model)
    names = list(tensors)
    if files.keys() == {CONFIG_FILE, WEIGHTS_FILE} and {PREFIX + n for n in names} == stored.keys():
        return files, warnings
    tensors = {PREFIX + name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    config["target_modules"] = layer_pattern(
        [n.partition(".lora_")[0] for n in names if ".lora_" in n]
    )
    projectors = (name for name, _ in model.named_modules() if prompter.family.is_projector(name))
    config["modules_to_save"] = [
        p for p in projectors if any(n.startswith(p) and ".lora_" not in n for n in names)
    ] or None
    config["task_type"] = config.get(CUE_KEY) and "CAUSAL_LM"
    weights = safetensors.torch.save(tensors, {"format": "pt"})
    return {CONFIG_FILE: json.dumps(config, indent=2).encode(), WEIGHTS_FILE: weights}, warnings


def _read(files: Files) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    try:
        config = dict(json.loads(files[CONFIG_FILE]))
        config["r"], _ = int(config["r"]), float(config["lora_alpha"])
        if WEIGHTS_FILE in files:
            tensors |= safetensors.torch.load(files[WEIGHTS_FILE])
    except (ValueError, TypeError, KeyError, SafetensorError) as error:
        raise _UnfitError(f"it is not a readable LoRA adapter ({error!r})") from None
    for name in sorted(name for name in files if name.endswith(".bin")):
        try:
            found = torch.load(io.BytesIO(files[name]), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
            found = None
        if not isinstance(found, dict) or not all(isinstance(t, Tensor) for t in found.values()):
            raise _UnfitError(f"{name} is damaged, or holds more than weights")
        tensors |= {str(key): tensor for key, tensor in found.items()}
    return config, tensors


def _renamed(stored: dict[str, Tensor], model: Any, prompter: Prompter) -> dict[str, Tensor]:
    """By today's names. transformers 4.52 moved the language model, and has the rules for that."""
    rules = [
        rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)
    ]
    known, tensors = model.state_dict(), dict[str, Tensor]()
    for key, tensor in stored.items():
        name = key.removeprefix(PREFIX)
        for old, new in prompter.family.own_code_names:
            name = new + name.removeprefix(old) if name.startswith(old) else name
        layer, lora, half = name.partition(".lora_")
        weight = f"{layer}.weight" if lora else name
        if weight not in known:
            weight = rename_source_key(weight, rules, [], model.base_model_prefix, known)[0]
        name = f"{weight.removesuffix('.weight')}{lora}{half}" if lora else weight
        if name in tensors and not torch.equal(tensors[name], tensor):
            raise _UnfitError(f"it has two different values for {name}")
        tensors[name] = tensor
    return tensors


def _check_options(config: dict[str, Any], tensors: dict[str, Tensor], prompter: Prompter) -> None:
    if config.get("peft_type") != "LORA" or not tensors:
        raise _UnfitError("it is not a LoRA adapter")
    if used := [option for option in _VARIANTS if config.get(option)]:
        raise _UnfitError(f"it uses {', '.join(used)}, and only plain LoRA is served")
    if str(config.get("init_lora_weights")).startswith(_REWRITE_THE_BACKBONE):
        raise _UnfitError(
            "it was trained on altered base weights. Convert it to plain LoRA with PEFT"
        )
    cue = config.get(CUE_KEY)
    if cue and (
        cue != prompter.cue or any(".lora_" not in key or in_projector(key) for key in tensors)
    ):
        raise _UnfitError(f"an activated LoRA needs {CUE_KEY} {prompter.cue}, and no projector")


def _check_weights(tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    for name in sorted(tensors.keys() - shapes.keys()):
        if "vision" in name or "visual" in name:
            raise _UnfitError(
                f"it has {'LoRA' if '.lora_' in name else 'weights'} in the vision tower ({name}). "
                "The tower runs once for each image, before the router picks an expert, so all "
                "experts must share it. Train the adapter on the language model alone"
            )
    for name, tensor in tensors.items():
        if name not in shapes:
            raise _UnfitError(f"{name} is in neither the language model's LoRA nor the projector")
        if tuple(tensor.shape) != shapes[name]:
            raise _UnfitError(f"{name} has shape {tuple(tensor.shape)}, not {shapes[name]}")
        if not tensor.isfinite().all():
            raise _UnfitError(f"{name} is not finite")
        halves = name.replace(".lora_A.", ".lora_B."), name.replace(".lora_B.", ".lora_A.")
        if not all(half in tensors for half in halves):
            raise _UnfitError(f"{name} lacks its other half")
    projector = {name for name in shapes if ".lora_" not in name}
    if (lacking := projector - tensors.keys()) and lacking != projector:
        raise _UnfitError(f"its projector lacks {min(lacking)}")
    if projector & tensors.keys() and any(map(in_projector, tensors.keys() - projector)):
        raise _UnfitError("it has both a whole projector and a LoRA on the projector")


def _other_base(config: dict[str, Any], model: str) -> list[str]:
    """A folder with a hub model's name, or the hub's cache of it, counts as that model."""
    if not (base := str(config.get("base_model_name_or_path") or "")):
        return []
    ours, theirs = Path(model.casefold()), Path(base.casefold())
    if ours == theirs or Path(base).resolve() == Path(model):
        return []
    hub, folder = sorted([ours, theirs], key=Path.is_absolute)
    cached = f"models--{'--'.join(hub.parts)}" in folder.parts
    if folder.is_absolute() and not hub.is_absolute() and (cached or folder.name == hub.name):
        return []
    return [
        f"The adapter was made for {base}, and this agent's backbone is {model}. Their shapes fit, "
        "but unless their weights are the same too, it will answer badly."
    ]


def _shapes(model: Any, prompter: Prompter, rank: int) -> dict[str, tuple[int, ...]]:
    decoder = linear_layers(model)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, module in model.named_modules():
        if name in decoder or (isinstance(module, torch.nn.Linear) and in_projector(name)):
            # GPT-2's layers hold their weights transposed.
            outputs, inputs = module.weight.shape[
                :: 1 if isinstance(module, torch.nn.Linear) else -1
            ]
            shapes[f"{name}.lora_A.weight"] = (rank, inputs)
            shapes[f"{name}.lora_B.weight"] = (outputs, rank)
        if prompter.family.is_projector(name):
            shapes |= {key: tuple(p.shape) for key, p in module.named_parameters(name)}
    return shapes
