"""Encoding and continuous decoding on one loaded backbone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import DynamicCache

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.weights import Mix
from cfr_ray.inference.kv_cache import BatchCache, Past, past_of
from cfr_ray.inference.runner import Generation
from cfr_ray.inference.sampling import TokenSequence
from cfr_ray.methods.lora.encoding import add_features, encode_rows, prompt_of
from cfr_ray.methods.lora.experts import Experts
from cfr_ray.models import tower_attention
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.hardware import pack_linear_layers

if TYPE_CHECKING:
    from cfr_ray.config.settings import Settings
    from cfr_ray.data.sample import Sample
    from cfr_ray.models.prompts import Prompter


class LoraRunner:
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
        self._sequences: list[TokenSequence] = []
        self._kv = BatchCache()

    @property
    def reuses_past(self) -> bool:
        return bool(self.settings.expert.scope == "answer")

    @torch.inference_mode()
    def encode(
        self,
        samples: Sequence[Sample],
        *,
        views: bool = True,
        answers: bool = False,
        past: bool = False,
    ) -> list[Encoded]:
        size = self.settings.encode.batch_size
        rows = encode_rows(samples, self.prompter, self.backbone, batch_size=size, answers=answers)
        if views:
            add_features(rows, self.model, size, past=past)
        return rows

    @torch.inference_mode()
    def start(self, generations: Sequence[Generation]) -> None:
        # Prompts are long enough to fill a pass, so each runs with its own experts alone.
        groups: dict[Mix, list[TokenSequence]] = defaultdict(list)
        for generation in generations:
            generation.row = prompt_of(generation.row)
            sequence = TokenSequence(generation, self.prompter, self.settings.generate.max_tokens)
            groups[generation.mix].append(sequence)
        pasts, last_states = [], []
        for mix, group in groups.items():
            rows, reach = [sequence.generation.row for sequence in group], self.experts.reach(mix)
            if reach and all(row.past for row in rows):
                states, past = self._read_endings(rows, mix, reach)
            else:
                states, past = self._read_prompts(rows, mix)
            last_states.append(states)
            pasts += past
        started = [sequence for group in groups.values() for sequence in group]
        self._extend(started, torch.cat(last_states))
        self._kv.join(pasts)
        self._sequences += started
        for generation in generations:
            generation.row.past = None

    @torch.inference_mode()
    def advance(self, generations: Sequence[Generation]) -> None:
        wanted = set(generations)
        rows = [i for i, sequence in enumerate(self._sequences) if sequence.generation in wanted]
        if not rows or len(rows) < len(self._sequences):
            self._sequences = [self._sequences[row] for row in rows]
            self._kv.keep(rows)
        if not rows:
            return
        device = self.backbone.device
        ids = torch.tensor([sequence.ids[-1:] for sequence in self._sequences], device=device)
        embeds = self.model.decoder.get_input_embeddings()(ids)
        with self.experts.applied([sequence.generation.mix for sequence in self._sequences]):
            hidden = self.model.hidden(embeds, self._kv.cache, **self._kv.step(device))
        self._extend(self._sequences, hidden[:, 0])

    @torch.inference_mode()
    def verify(self) -> None:
        backbone, (sample, inputs) = self.backbone, self.prompter.example()
        expected = backbone.model(**backbone.place(inputs)).logits[0, -1].float()
        try:
            (row,) = self.encode([sample], views=False)
            found = self.model.logits(self.model.hidden(self.model.embed([row.tensors]))[0, -1])
        except (RuntimeError, TypeError, AttributeError) as error:
            raise backbone.unsupported(f"its parts do not run apart ({error})") from error
        tolerance = 1e-3 if backbone.dtype == torch.float32 else 5e-2
        if (found - expected).norm() > tolerance * expected.norm():
            raise backbone.unsupported("its parts, run apart, give other logits than the whole")

    def _read_prompts(self, rows: Sequence[Encoded], mix: Mix) -> tuple[Tensor, list[Past]]:
        """Return each prompt's last hidden state, and its keys and values."""
        embeds = self.model.embed([row.tensors for row in rows], self.experts.projector(mix))
        cache, lengths = DynamicCache(), [row.length for row in rows]
        with self.experts.applied([mix] * len(rows), prompts=lengths):
            hidden = self.model.hidden(embeds, cache)
        states = torch.stack([hidden[index, n - 1] for index, n in enumerate(lengths)])
        return states, [past_of(cache, index, slice(n)) for index, n in enumerate(lengths)]

    def _read_endings(
        self, rows: Sequence[Encoded], mix: Mix, reach: int
    ) -> tuple[Tensor, list[Past]]:
        """The same, taking all but the last `reach` tokens from the routing pass."""
        kv, device = BatchCache(), self.backbone.device
        kv.join([[(k[:, :-reach], v[:, :-reach]) for k, v in row.past] for row in rows])
        embeds = self.model.embed([{"ids": row.tensors["ids"][-reach:]} for row in rows])
        with self.experts.applied([mix] * len(rows)):
            hidden = self.model.hidden(embeds, kv.cache, **kv.step(device, reach))
        return hidden[:, -1], kv.rows()

    def _extend(self, sequences: Sequence[TokenSequence], hidden: Tensor) -> None:
        logits = self.model.logits(hidden)
        for sequence, row, best in zip(sequences, logits, logits.argmax(1).tolist(), strict=True):
            sequence.extend(row, best)
