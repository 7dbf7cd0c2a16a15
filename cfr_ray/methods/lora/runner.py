"""Encoding and continuous decoding on one loaded backbone."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.weights import Mix, Weights
from cfr_ray.inference.kv_cache import KvCache
from cfr_ray.inference.runner import ChunkedRunner, Generation, Sampling
from cfr_ray.inference.sequence import TokenSequence, Vocabulary
from cfr_ray.methods.lora.batch import Batch
from cfr_ray.methods.lora.encoding import add_features, encode_rows, prompt_of, tokenised
from cfr_ray.methods.lora.expert_slots import ExpertSlots
from cfr_ray.methods.lora.experts import Experts
from cfr_ray.methods.lora.fixed_step import FixedStep
from cfr_ray.methods.lora.losses import answer_logits, soft_targets
from cfr_ray.methods.lora.seen_images import SeenImages
from cfr_ray.models import tower_attention
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.hardware import attention_for_new_lengths
from cfr_ray.models.packed_layers import pack_linear_layers

if TYPE_CHECKING:
    from cfr_ray.config.settings import Settings
    from cfr_ray.data.sample import Sample
    from cfr_ray.models.prompts.prompter import Prompter

_BESIDE_AN_ANSWER = {"cpu": 48, "cuda": 512}
"""Tokens of prompts that take about twice as long as the step of one answer."""
_ALONE = {"cpu": 512, "cuda": 4096}


class LoraRunner(ChunkedRunner):
    def __init__(self, settings: Settings, prompter: Prompter, backbone: Backbone) -> None:
        self.settings, self.prompter, self.backbone = settings, prompter, backbone
        self.model = backbone.language_model()
        towers = set(backbone.model.modules())
        if self.model.projector is not None:  # Experts copy it and load their own weights.
            towers -= set(self.model.projector.modules())
        pack_linear_layers(towers)
        if tower_attention.suits(backbone.model):
            tower_attention.attend_by_head(backbone.model)
        self.experts = Experts(backbone, settings.generate.max_experts)
        self._images = SeenImages(backbone, settings.encode.batch_size)
        self._vocabulary = Vocabulary(prompter, self.model.head.out_features)
        self.fixed_shapes = backbone.device.type == "cuda"
        """Whether decoding takes the `FixedStep`. It is read once, before the first answer."""

    @cached_property
    @torch.inference_mode()
    def batch(self) -> Batch:
        """A runner that only encodes needs no cache."""
        generate, limit = self.settings.generate, self.prompter.limit
        summed_rank, slots = generate.max_experts * self.settings.expert.rank, None
        if self.fixed_shapes:  # Before the cache, which takes a share of what is left.
            slots = ExpertSlots(self.backbone, self.experts, summed_rank)
        cache = KvCache(self.model, generate.cache_tokens, limit, generate.batch_size * limit)
        fixed = FixedStep(self.model, self.experts, slots, cache, limit) if slots else None
        return Batch(self.model, self.experts, self._images, cache, fixed)

    @property
    def problem(self) -> str | None:
        return self.batch.fixed.problem if "batch" in vars(self) and self.batch.fixed else None

    @torch.inference_mode()
    def encode(
        self,
        samples: Sequence[Sample],
        *,
        views: bool = True,
        answers: bool = False,
        past: bool = False,
    ) -> list[Encoded]:
        size, see = self.settings.encode.batch_size, self._images.see if past else None
        rows = encode_rows(samples, self.prompter, self.backbone, size, answers=answers, see=see)
        if views:
            add_features(rows, self.model, size, self.batch.offer if past else None)
        return rows

    @torch.inference_mode()
    def add_views(self, rows: Sequence[Encoded]) -> None:
        """Give rows that were encoded without views their views."""
        add_features(rows, self.model, self.settings.encode.batch_size)

    @torch.inference_mode()
    def teach(self, rows: Sequence[Encoded], expert: Weights) -> None:
        mix = ((expert, 1.0),)
        by_row = bool(self.experts.load(expert).reach)  # It starts at another token in each.
        for at in range(0, len(rows), size := 1 if by_row else self.settings.encode.batch_size):
            batch = [row.tensors for row in rows[at : at + size]]
            inputs = self.model.inputs(batch, self.experts.projector(mix))
            with self.experts.applied_with_answer(mix, batch[0]):
                logits = answer_logits(self.model, inputs, batch, packed=not by_row)
            for row, targets in zip(batch, soft_targets(logits, batch), strict=True):
                row.update(targets)

    def prepare(self, row: Sample | Encoded, mix: Mix, sampling: Sampling) -> Generation:
        prompt = prompt_of(row) if isinstance(row, Encoded) else tokenised(row, self.prompter)
        generation = Generation(prompt, mix, sampling)
        generation.state = TokenSequence(generation, self._vocabulary)
        return generation

    @torch.inference_mode()
    def admit(self, generation: Generation) -> bool:
        return self.batch.admit(generation.state)

    def keep(self, generations: Sequence[Generation]) -> None:
        if "batch" in vars(self):
            self.batch.keep(generations)

    @torch.inference_mode()
    def step(self, tokens: int) -> int:
        with attention_for_new_lengths(self.backbone.device):
            return self.batch.step(tokens)

    def allowance(self, running: int) -> int:
        """A step of more answers takes longer in any case, so it may read more."""
        kind = self.backbone.device.type
        beside_one = self.settings.generate.prefill_tokens or _BESIDE_AN_ANSWER[kind]
        most = max(_ALONE[kind], beside_one)
        return min(most, beside_one * (running + 1) // 2) if running else most

    def cost(self, row: Encoded) -> int:
        return row.length + self._images.cost(row)

    @torch.inference_mode()
    def verify(self) -> None:
        backbone, (sample, inputs) = self.backbone, self.prompter.example()
        expected = backbone.model(**backbone.place(inputs)).logits[0, -1].float()
        try:
            (row,) = self.encode([sample], views=False)
            found = self.model.logits(self.model.hidden(self.model.inputs([row.tensors]))[0, -1])
        except (RuntimeError, TypeError, AttributeError) as error:
            raise backbone.unsupported(f"its parts do not run apart ({error})") from error
        tolerance = 1e-3 if backbone.dtype == torch.float32 else 5e-2
        if (found - expected).norm() > tolerance * expected.norm():
            raise backbone.unsupported("its parts give other logits than the whole model")
