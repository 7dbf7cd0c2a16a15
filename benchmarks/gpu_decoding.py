"""The time of a decoding step: the engine's, and that of `generate` on one PEFT batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
import peft
import torch
from gpu_card import DEVICE, DTYPE, Card, host_reads, now
from gpu_model import RandomModel

from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Weights
from cfr_ray.inference.constraint import Constraint, matcher
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.inference.sequence import Vocabulary
from cfr_ray.routing.router import Route, Router

EXPERTS = ["first", "second", "third", "fourth"]
WARM_UP = 3
"""Steps that are not counted. They include the capture of a graph."""
LINE = {
    "properties": {"name": {"type": "string", "maxLength": 24}, "paid": {"type": "boolean"}},
    "required": ["name", "paid"],
    "additionalProperties": False,
    "type": "object",
}
SCHEMA = {"type": "array", "items": LINE, "minItems": 50}
"""No answer in it ends while it is timed."""
SAMPLINGS = {
    "greedy": Sampling(),
    "temperature": Sampling(temperature=0.8),
    "temperature and top_p": Sampling(temperature=0.8, top_p=0.95),
    "schema": Sampling(constraint=Constraint.of_schema(SCHEMA)),
}
Gauge = Callable[[], float]
"""It is read after each step, as a clock is."""


class Decoding:
    def __init__(self, model: RandomModel) -> None:
        self.model, self.steps = model, WARM_UP + (3 if model.tiny else 48)
        self.plain = peft.get_peft_model(model.twin(), model.lora_config(), EXPERTS[0])
        for name in EXPERTS[1:]:
            self.plain.add_adapter(name, model.lora_config())
        for name, weight in self.plain.named_parameters():
            if "lora_" in name:
                weight.data = weight.data.to(DTYPE).normal_(std=0.002)
        self.plain.eval().save_pretrained(model.folder / "experts", save_embedding_layers=False)
        experts = {}
        for name in EXPERTS:
            files = (model.folder / "experts" / name).glob("adapter_*")
            experts[name] = Weights(name, {file.name: file.read_bytes() for file in files}.copy)
        self.experts = ExpertSet(1, Router((), model.settings.router, {}), experts, 128)
        self.runner = model.runner()
        self.runner.fixed_shapes = True  # As on a GPU, also with --tiny.
        self.engine = Engine(lambda: self.runner, model.settings.generate)
        self.vocabulary = Vocabulary(model.prompter, model.text_config.vocab_size)

    def ours(self, samples: Sequence[Sample], sampling: Sampling, gauge: Gauge) -> float:
        """Return by how much the gauge rises in a median step, once every row is decoding."""
        sampling = replace(sampling, max_tokens=2 * self.steps + len(samples), ignore_eos=True)
        requests = [
            Request(sample, self.experts, sampling=sampling, route=Route({name: 1.0}, {}, 0.0))
            for sample, name in zip(samples, _experts_of(samples), strict=True)
        ]
        for request in requests:
            self.engine.submit(request)
        readings: list[float] = []
        while len(readings) < self.steps:
            self.engine.step(streaming=False)
            if ended := [request for request in requests if request.done]:
                raise ended[0].error or RuntimeError("An answer ended while it was being timed.")
            if all(request.generation and request.generation.tokens for request in requests):
                readings.append(gauge())
        for request in requests:
            request.cancelled = True
        self.engine.step()
        return median(np.diff(readings[WARM_UP:]))

    def theirs(self, samples: Sequence[Sample], sampling: Sampling, gauge: Gauge) -> float:
        """Return the same for `generate`, with each row's adapter named in one batch."""
        readings = []

        def after_step(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            readings.append(gauge())
            return ids.new_zeros(len(ids), dtype=torch.bool)

        options: dict[str, Any] = {"do_sample": bool(sampling.temperature)}
        if sampling.temperature:
            options |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
        if sampling.constraint:
            options["logits_processor"] = [self._masking(sampling.constraint, len(samples))]
        self.plain.generate(
            **self.model.plain_inputs(samples),
            **options,
            adapter_names=_experts_of(samples),
            min_new_tokens=self.steps,
            max_new_tokens=self.steps,
            stopping_criteria=[after_step],
        )
        return median(np.diff(readings[WARM_UP:]))

    def bytes_read(self, samples: Sequence[Sample]) -> int:
        """Return what a step must read: the layers, the head, the experts and the rows' past."""
        text, used = self.model.text_config, set(_experts_of(samples))
        lora = sum(p.numel() for name, p in self.plain.named_parameters() if "lora_" in name)
        tokens = sum(
            len(self.model.prompter.prompt_ids(each)) + self.steps // 2 for each in samples
        )
        past = 2 * text.num_hidden_layers * text.num_key_value_heads * text.head_dim * tokens
        weights = self.model.layer_weights + text.vocab_size * text.hidden_size
        return (weights + lora * len(used) // len(EXPERTS) + past) * DTYPE.itemsize

    def _masking(self, constraint: Constraint, rows: int) -> Callable[..., torch.Tensor]:
        """Return a logits processor that holds each row to the constraint, with llguidance."""
        grammar, tokenizer = constraint.grammar(spaced=True), self.vocabulary.tokenizer
        matchers = [matcher(tokenizer, grammar, constraint.title) for _ in range(rows)]
        has_begun = False

        def mask(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal has_begun
            if has_begun:
                for each, token in zip(matchers, ids[:, -1].tolist(), strict=True):
                    each.consume_token(token)
            has_begun = True
            flags = np.stack([np.frombuffer(m.compute_logit_bias(), np.uint8) for m in matchers])
            allowed = torch.from_numpy(flags).to(DEVICE)[:, : scores.shape[1]]
            return scores.masked_fill(allowed == 0, -torch.inf)

        return mask


def _experts_of(samples: Sequence[Sample]) -> list[str]:
    return [EXPERTS[number % len(EXPERTS)] for number in range(len(samples))]


def measure(model: RandomModel, card: Card) -> None:
    decoding = Decoding(model)
    sides = decoding.ours, decoding.theirs
    for rows in (1, 4 if model.tiny else 32):
        samples = model.samples(rows)
        title = f"{rows} rows over {len(EXPERTS)} experts" if rows > 1 else "1 row"
        limit, times = 1e3 * decoding.bytes_read(samples) / card.bytes_a_second, {}
        for name, sampling in SAMPLINGS.items():
            ours, plain = (1e3 * side(samples, sampling, now) for side in sides)
            times[name] = ours
            with host_reads() as reads:
                counts = [side(samples, sampling, reads.__len__) for side in sides]
            print(
                f"A step of {title}, {name}: {ours:.2f} ms ({ours / times['greedy'] - 1:+.0%}) "
                f"against {plain:.2f} ms, {plain / ours:.2f}× as fast. "
                f"The limit is {limit:.2f} ms. "
                f"Reads by the host: {counts[0]:g} against {counts[1]:g}",
                flush=True,
            )
    if decoding.runner.problem:
        raise SystemExit(f"These are the times of the plain step. {decoding.runner.problem}")
