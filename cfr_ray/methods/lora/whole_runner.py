"""The general path: the model's own `forward` and `generate`, on one row at a time."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.weights import Mix, Weights
from cfr_ray.inference.batch_sampler import BatchSampler
from cfr_ray.inference.runner import ChunkedRunner, Generation, Sampling
from cfr_ray.inference.sequence import TokenSequence, Vocabulary
from cfr_ray.methods.lora.encoding import DEPTHS, pooled, prompt_of
from cfr_ray.methods.lora.experts import Experts
from cfr_ray.methods.lora.losses import soft_targets, whole_logits
from cfr_ray.methods.lora.whole_rows import model_inputs, whole_rows
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.hardware import attention_for_new_lengths
from cfr_ray.models.language_model import at_depths

if TYPE_CHECKING:
    from cfr_ray.config.settings import Settings
    from cfr_ray.data.sample import Sample
    from cfr_ray.models.prompts.prompter import Prompter


class WholeRunner(ChunkedRunner):
    def __init__(self, settings: Settings, prompter: Prompter, backbone: Backbone) -> None:
        self.prompter, self.backbone = prompter, backbone
        self.experts = Experts(backbone, settings.generate.max_experts)
        self._vocabulary = Vocabulary(prompter, prompter.config.get_text_config().vocab_size)
        self._running: _Generating | None = None
        # Our sampler chooses each token, so none of the model's own defaults may act before it.
        backbone.model.generation_config = transformers.GenerationConfig()

    @torch.inference_mode()
    def encode(
        self,
        samples: Sequence[Sample],
        *,
        views: bool = True,
        answers: bool = False,
        past: bool = False,
    ) -> list[Encoded]:
        rows = whole_rows(samples, self.prompter, answers=answers)
        for row, sample in zip(rows, samples, strict=True) if views else ():
            self._add_features(row, has_images=bool(sample.images))
        return rows

    def verify(self) -> None:
        """It is the model itself that runs."""

    @torch.inference_mode()
    def teach(self, rows: Sequence[Encoded], expert: Weights) -> None:
        mix = ((expert, 1.0),)
        for row in (each.tensors for each in rows):
            with self.experts.applied_with_answer(mix, row), self._projector_of(mix):
                row.update(*soft_targets(whole_logits(self.backbone, row), [row]))

    def prepare(self, row: Sample | Encoded, mix: Mix, sampling: Sampling) -> Generation:
        if not isinstance(row, Encoded):
            (row,) = whole_rows([row], self.prompter, answers=False)
        generation = Generation(prompt_of(row), mix, sampling)
        generation.state = TokenSequence(generation, self._vocabulary)
        return generation

    def admit(self, generation: Generation) -> bool:
        """A model may keep an answer's state in itself, so answers take turns."""
        if is_free := self._running is None:
            for expert, _ in generation.mix:
                self.experts.load(expert)
            self._running = _Generating(generation.state, self.backbone)
        return is_free

    def keep(self, generations: Sequence[Generation]) -> None:
        if self._running and self._running.sequence.generation not in generations:
            self._running.resume(go_on=False)
            self._running = None

    def step(self, tokens: int) -> int:
        if self._running:
            mix = self._running.sequence.generation.mix
            with self.experts.applied_to_one_row(mix), self._projector_of(mix):
                self._running.resume(go_on=True)
        return 0

    def allowance(self, running: int) -> int:
        return 1

    def cost(self, row: Encoded) -> int:
        return 0

    @contextmanager
    def _projector_of(self, mix: Mix) -> Iterator[None]:
        model, name = self.backbone.model, self.backbone.projector_name
        with ExitStack() as stack:
            if own := self.experts.projector(mix):
                stack.callback(model.set_submodule, name, model.get_submodule(name))
                model.set_submodule(name, own)
            yield

    def _add_features(self, row: Encoded, *, has_images: bool) -> None:
        began, prompt, model = time.perf_counter(), prompt_of(row).tensors, self.backbone.model
        patches: list[Tensor] = []
        with ExitStack() as stack:
            if name := self.backbone.projector_name:
                hook = model.get_submodule(name).register_forward_pre_hook
                stack.enter_context(hook(lambda _, given: patches.extend(given[:1])))
            inputs = model_inputs(prompt, self.backbone)
            layers = model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
        # Some models, such as Gemma 3n, have several streams of states. The first is the main one.
        states = [each.flatten(0, -3)[0] for each in at_depths(layers, DEPTHS)]
        if has_images and not patches:  # With no projector, an image is what it adds to the text.
            patches = [states[-1][~prompt["words"]]]
        row.features |= pooled(torch.stack(states), prompt["words"], patches)
        row.pooling_seconds = time.perf_counter() - began


class _Generating:
    """`generate` on a thread that stops after each token, so that a step stays one token."""

    def __init__(self, sequence: TokenSequence, backbone: Backbone) -> None:
        self.sequence, self._backbone = sequence, backbone
        self._orders, self._pauses = SimpleQueue[bool](), SimpleQueue[None]()
        self._is_over = False
        threading.Thread(target=self._run, args=[torch.get_num_threads()], daemon=True).start()

    def resume(self, *, go_on: bool) -> None:
        """Return after the next token or, without `go_on`, at once."""
        if not self._is_over:
            self._orders.put(go_on)
            self._pauses.get()

    def _run(self, threads: int) -> None:
        generation = self.sequence.generation
        try:
            torch.get_num_threads()  # A thread's first call takes over the process's setting.
            torch.set_num_threads(threads)
            if self._orders.get():
                with torch.inference_mode(), attention_for_new_lengths(self._backbone.device):
                    self._backbone.model.generate(
                        **model_inputs(generation.row.tensors, self._backbone),
                        do_sample=False,
                        max_new_tokens=self.sequence.budget,
                        logits_processor=[self._choose],
                        stopping_criteria=[self._pause],
                    )
        except Exception as error:
            generation.error = error
        finally:
            self._is_over = True
            self._pauses.put(None)

    def _choose(self, ids: Tensor, logits: Tensor) -> Tensor:
        BatchSampler().extend([self.sequence], logits)
        if error := self.sequence.generation.error:
            raise error
        only = torch.full_like(logits, -torch.inf)
        only[0, self.sequence.ids[-1]] = 0
        return only

    def _pause(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        """Return whether to stop."""
        if not (is_over := self.sequence.generation.finish_reason is not None):
            self._pauses.put(None)
            is_over = not self._orders.get()
        return torch.tensor([is_over], device=ids.device)
