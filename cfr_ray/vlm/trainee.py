"""A new PEFT LoRA expert on the frozen language model."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cfr_ray.method import Files, Lesson
from cfr_ray.settings import Settings
from cfr_ray.vlm.backbone import Backbone, Row
from cfr_ray.vlm.lora import CONFIG_FILE, WEIGHTS_FILE
from cfr_ray.vlm.prompts import Prompter


class LoraTrainee(nn.Module):
    def __init__(
        self, settings: Settings, lesson: Lesson, prompter: Prompter, backbone: Backbone
    ) -> None:
        super().__init__()
        self._train = settings.train
        own_projector = settings.expert.projector and lesson.has_images
        # Workers hang unless they all run the same modules, with or without an image.
        self._filler = (
            backbone.see([prompter.pixels(Image.new("RGB", (64, 64)))])[0][:1]
            if prompter.sees and (settings.train.workers > 1 or settings.train.zero_stage == 3)
            else None
        )
        config = peft.LoraConfig(
            r=settings.expert.rank,
            lora_alpha=settings.expert.alpha,
            lora_dropout=settings.expert.dropout,
            target_modules=_pattern(list(backbone.linear_layers())),
            modules_to_save=[str(backbone.projector_name)] if own_projector else None,
            revision=settings.backbone.revision,
        )
        if lesson.start is None:
            adapted = peft.get_peft_model(backbone.model, config)
        else:
            with tempfile.TemporaryDirectory() as folder:
                for name, data in lesson.start.read().items():
                    Path(folder, name).write_bytes(data)
                adapted = peft.PeftModel.from_pretrained(backbone.model, folder, is_trainable=True)
        # Not a submodule: DeepSpeed would shard and broadcast the idle vision tower.
        self._save = adapted.save_pretrained
        if settings.train.gradient_checkpointing:
            backbone.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.model = backbone.language_model()
        self._attention = self._fused_attention = self.model.config._attn_implementation
        self.train()

    def forward(self, rows: Sequence[Row]) -> Tensor:
        embeds = self.model.embed(rows, filler=self._filler)
        if embeds.is_cpu and embeds.dtype == torch.bfloat16:
            # The fused kernel's backward pass is slow here, and pays only for long rows.
            self._attend_with("eager" if embeds.shape[1] <= 256 else self._fused_attention)
        hidden = self.model.hidden(embeds)
        learned = pad_sequence([row["learned"][1:] for row in rows], batch_first=True)
        targets = torch.cat([row["ids"][row["learned"]] for row in rows]).to(hidden.device)
        # The head is the widest layer, so it runs only where there is a label.
        logits = self.model.logits(hidden[:, :-1][learned.to(hidden.device)])
        return nn.functional.cross_entropy(logits, targets, reduction="sum")

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = {name: p for name, p in self.named_parameters() if p.requires_grad}
        lora = [p for name, p in trained.items() if ".lora_" in name]
        projector = [p for name, p in trained.items() if ".lora_" not in name]
        rates = (lora, self._train.learning_rate), (projector, self._train.projector_learning_rate)
        return [{"params": params, "lr": rate} for params, rate in rates if params]

    def export(self) -> dict[str, Files]:
        with tempfile.TemporaryDirectory() as folder:
            self._save(folder, save_embedding_layers=False)
            names = CONFIG_FILE, WEIGHTS_FILE
            return {"expert": {name: Path(folder, name).read_bytes() for name in names}}

    def _attend_with(self, implementation: str) -> None:
        if implementation != self._attention:
            self.model.decoder.set_attn_implementation(implementation)
            self._attention = implementation


def _pattern(layers: list[str]) -> str:
    """A regular expression for these full names, with the block numbers left open."""
    return "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(n)) for n in layers}))
