"""A new PEFT LoRA expert on the frozen language model."""

from __future__ import annotations

import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import peft
import torch
from torch import Tensor, nn

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.weights import Files
from cfr_ray.errors import SettingsError
from cfr_ray.methods.base import TrainingData
from cfr_ray.methods.lora.encoding import encode_rows
from cfr_ray.methods.lora.experts import (
    CUE_KEY,
    from_position,
    layer_pattern,
)
from cfr_ray.methods.lora.losses import answer_logits, answer_loss, end_to_end_logits, whole_logits
from cfr_ray.methods.lora.whole_rows import whole_rows
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.hub import hub_revision
from cfr_ray.models.language_model import Row
from cfr_ray.models.peft_files import CONFIG_FILE, WEIGHTS_FILE
from cfr_ray.models.row_attention import ROW_ATTENTION
from cfr_ray.training.layers import Layers
from cfr_ray.training.sharding import is_sharded
from cfr_ray.training.trainable import TrainableModel

if TYPE_CHECKING:
    from cfr_ray.config.settings import Settings, TrainSettings
    from cfr_ray.data.sample import Sample
    from cfr_ray.models.memory import PassMemory
    from cfr_ray.models.prompts.prompter import Prompter


class TrainableLora(nn.Module, TrainableModel):
    def __init__(
        self,
        settings: Settings,
        data: TrainingData,
        prompter: Prompter,
        backbone: Backbone,
        memory: PassMemory | None = None,
    ) -> None:
        super().__init__()
        self._train, self._corrects = settings.train, data.corrects
        self._prompter, self._backbone = prompter, backbone
        self._memory, self._is_quantised = memory, bool(settings.backbone.quantize)
        self.end_to_end = backbone.device.type != "cpu"
        """Whether every pass runs with no padding. A CPU chooses for each pass."""
        self._cue = prompter.cue if settings.expert.scope == "answer" else None
        self._runs_apart = backbone.family.runs_apart
        has_own = data.has_images and backbone.projector_name and not self._cue
        projector = settings.expert.projector if has_own else False
        in_step = settings.train.workers > 1 or settings.train.zero_stage == 3
        if not self._runs_apart:
            _check_general_path(settings, backbone, projector=bool(projector))
        layers = list(backbone.linear_layers())
        if projector == "lora" and data.start is None:
            layers += _projector_layers(backbone)
        # Workers hang unless they all run the same modules, with or without an image.
        self._filler = None
        if prompter.sees and in_step and self._runs_apart:
            (self._filler,) = backbone.see([prompter.blank_image()])
        config = peft.LoraConfig(
            r=settings.expert.rank,
            lora_alpha=settings.expert.alpha,
            lora_dropout=settings.expert.dropout,
            target_modules=layer_pattern(layers),
            modules_to_save=[str(backbone.projector_name)] if projector is True else None,
            revision=hub_revision(settings.backbone.revision),
        )
        if data.start is None:
            adapted = peft.get_peft_model(backbone.model, config)
        else:
            files = data.start.read()
            self._cue = json.loads(files[CONFIG_FILE]).get(CUE_KEY)
            with tempfile.TemporaryDirectory() as folder:
                for name, content in _activated_by(None, files).items():
                    Path(folder, name).write_bytes(content)
                adapted = peft.PeftModel.from_pretrained(backbone.model, folder, is_trainable=True)
        # Not a submodule: DeepSpeed would shard and broadcast the idle vision tower.
        self._save = adapted.save_pretrained
        # PEFT finds where to activate from `input_ids`, and we pass only embeddings.
        self._acts: Tensor | None = None
        for name, layer in adapted.named_modules() if self._cue else ():
            if name.endswith(".lora_A.default"):
                layer.register_forward_hook(lambda _, __, low: low * self._acts)
        self.model = backbone.language_model()
        self._layers = Layers(self.model.decoder)
        self._attention = self._fused_attention = self.model.config._attn_implementation
        self.train()

    def forward(self, rows: Sequence[Row]) -> Tensor:
        self._layers.checkpointing = self._needs_checkpointing(rows)
        if not self._runs_apart:
            return torch.stack([*map(self._whole_loss, rows)]).sum()
        logits = self._end_to_end_logits(rows) if self.end_to_end else self._cpu_logits(rows)
        return answer_loss(logits, rows, until_right=self._corrects)

    def pass_memory(self) -> PassMemory | None:
        return self._memory

    def before_training(self, settings: TrainSettings, tokens: int) -> None:
        self._train, compiles = settings, settings.compile
        if compiles is None:
            compiles = self._layers.repay_compiling(tokens, self._backbone.device)
        if compiles and self._can_compile():
            self._layers.compile()
            self.end_to_end = True  # Then only the number of tokens varies.
        elif settings.compile:
            logging.getLogger("cfr_ray").warning(
                "train.compile has no effect with backbone.quantize, ZeRO-3, expert.scope=answer, "
                "a mixture-of-experts model or the general path."
            )

    def encode(self, samples: Sequence[Sample]) -> list[Encoded]:
        if not self._runs_apart:
            return whole_rows(samples, self._prompter, answers=True)
        return encode_rows(samples, self._prompter, self._backbone, len(samples), answers=True)

    def adapted_layers(self) -> dict[str, Any]:
        """PEFT's layers, by their full names."""
        return {n: m for n, m in self._backbone.model.named_modules() if hasattr(m, "lora_A")}

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = {name: p for name, p in self.named_parameters() if p.requires_grad}
        lora = [p for name, p in trained.items() if not name.startswith("model.projector.")]
        projector = [p for name, p in trained.items() if name.startswith("model.projector.")]
        rates = (lora, self._train.learning_rate), (projector, self._train.projector_learning_rate)
        return [{"params": params, "lr": rate} for params, rate in rates if params]

    def export(self) -> dict[str, Files]:
        with tempfile.TemporaryDirectory() as folder:
            self._save(folder, save_embedding_layers=False)
            names = CONFIG_FILE, WEIGHTS_FILE
            files = {name: Path(folder, name).read_bytes() for name in names}
        return {"expert": _activated_by(self._cue, files) if self._cue else files}

    def _needs_checkpointing(self, rows: Sequence[Row]) -> bool:
        if self._cue and not self._runs_apart:
            return False  # Every row would be recomputed with the last row's activation.
        if self._train.gradient_checkpointing is not None or self._memory is None:
            return bool(self._train.gradient_checkpointing)
        lengths = [len(row["ids"]) for row in rows]
        tokens = sum(lengths) if self.end_to_end else len(rows) * max(lengths)
        return not self._memory.times(tokens, sum(int(row["learned"].sum()) for row in rows))

    def _can_compile(self) -> bool:
        """Not with hooks in each layer, quantised kernels, or a mixture of experts."""
        has_hooks = bool(self._cue) or is_sharded(self._train)
        is_mixture = any(name.endswith(".experts") for name, _ in self.model.named_modules())
        return self._runs_apart and not (has_hooks or self._is_quantised or is_mixture)

    def _end_to_end_logits(self, rows: Sequence[Row]) -> Tensor:
        self._attend_with(ROW_ATTENTION)
        self._activate(rows)
        return end_to_end_logits(self.model, rows, self._filler)

    def _cpu_logits(self, rows: Sequence[Row]) -> Tensor:
        inputs = self.model.inputs(rows, filler=self._filler)
        if inputs.embeds.dtype == torch.bfloat16:
            # The fused kernel's backward pass is slow here, and pays only for long rows.
            self._attend_with("eager" if inputs.embeds.shape[1] <= 256 else self._fused_attention)
        self._activate(rows)
        return answer_logits(self.model, inputs, rows, packed=not self._cue)

    def _whole_loss(self, row: Row) -> Tensor:
        self._activate([row])
        return answer_loss(whole_logits(self._backbone, row), [row], until_right=self._corrects)

    def _activate(self, rows: Sequence[Row]) -> None:
        if self._cue:
            starts = [len(row["words"]) - len(self._cue) for row in rows]
            lengths = [len(row["ids"]) for row in rows]
            acts = from_position(starts, max(lengths), self._backbone.device)
            if self.end_to_end:
                acts = torch.cat([acts[at, :length] for at, length in enumerate(lengths)])[None]
            self._acts = acts

    def _attend_with(self, implementation: str) -> None:
        if implementation != self._attention:
            self.model.decoder.set_attn_implementation(implementation)
            self._attention = implementation


def _check_general_path(settings: Settings, backbone: Backbone, *, projector: bool) -> None:
    """It runs row by row, so workers differ in which modules they run, and how often."""
    train = settings.train
    obstacles = {
        "train.zero_stage=2": train.zero_stage == 3,
        "expert.projector=false or train.workers=1": projector and train.workers > 1,
        "expert.scope=all": settings.expert.scope == "answer" and train.gradient_checkpointing,
    }
    if needed := [setting for setting, applies in obstacles.items() if applies]:
        raise SettingsError(f"{backbone.name} takes the general path, which needs {needed[0]}.")


def _projector_layers(backbone: Backbone) -> list[str]:
    name = str(backbone.projector_name)
    modules = backbone.model.get_submodule(name).named_modules(prefix=name)
    if not (layers := [name for name, module in modules if isinstance(module, nn.Linear)]):
        raise SettingsError(
            f"expert.projector: the projector of {backbone.name} has no linear layer to put a "
            "LoRA on. Set it to true or false."
        )
    return layers


def _activated_by(cue: list[int] | None, files: Files) -> Files:
    """Make it PEFT's activated LoRA, which acts from these tokens on, or else a plain one."""
    config = json.loads(files[CONFIG_FILE]) | {CUE_KEY: cue, "task_type": cue and "CAUSAL_LM"}
    return files | {CONFIG_FILE: json.dumps(config, indent=2).encode()}
