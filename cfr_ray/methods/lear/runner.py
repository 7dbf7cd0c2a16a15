"""Encoding and classifying on one loaded ViT."""

import time
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import torch
from PIL import Image

from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import DataError, InputError
from cfr_ray.inference.runner import Generation, Runner
from cfr_ray.methods.lear.expert import Expert, holds_branches, load_branches
from cfr_ray.models.packed_layers import pack_linear_layers
from cfr_ray.models.vit import Branches, Vit


def inspect_sample(sample: Sample) -> None:
    if len(sample.images) != 1:
        raise DataError(f"not one image: LEAR classifies exactly one, not {len(sample.images)}")


@torch.no_grad()
def encode_images(samples: Sequence[Sample], vit: Vit, *, answers: bool) -> list[Encoded]:
    for sample in samples:
        inspect_sample(sample)
    hidden, taps = vit.below(vit.pixels([sample.images[0].load() for sample in samples]))
    rows = [Encoded({"hidden": h, "taps": t}) for h, t in zip(hidden, taps, strict=True)]
    for row, sample in zip(rows, samples, strict=True) if answers else ():
        row.tensors["label"] = torch.tensor([*sample.answers[0].encode()], dtype=torch.uint8)
    return rows


class LearRunner(Runner):
    def __init__(self, settings: Settings, vit: Vit) -> None:
        self._vit, self._batch_size = vit, settings.encode.batch_size
        pack_linear_layers(module for block in vit.lower for module in block.modules())
        self._expert = lru_cache(settings.generate.max_experts)(self._read_expert)
        # Two releases overlap during a swap.
        self._shared = lru_cache(2)(lambda weights: self._branches(weights.read()))

    @torch.inference_mode()
    def encode(
        self,
        samples: Sequence[Sample],
        *,
        views: bool = True,
        answers: bool = False,
        past: bool = False,
    ) -> list[Encoded]:
        rows = []
        for start in range(0, len(samples), self._batch_size):
            batch = samples[start : start + self._batch_size]
            encoded = encode_images(batch, self._vit, answers=answers)
            if views:  # From the original blocks, which no domain changes.
                began = time.perf_counter()
                hidden, _ = self._vit.batch([row.tensors for row in encoded])
                for row, feature in zip(encoded, self._vit.top(hidden), strict=True):
                    row.features["image"] = feature.float().cpu().numpy()
                    row.pooling_seconds = time.perf_counter() - began
            rows += encoded
        return rows

    @torch.inference_mode()
    def start(self, generations: Sequence[Generation]) -> None:
        groups: dict[Weights, list[Generation]] = defaultdict(list)
        for generation in generations:
            if not generation.mix:
                raise InputError("LEAR's plain backbone has no classes, so an expert must answer.")
            groups[generation.mix[0][0]].append(generation)
        for weights, group in groups.items():
            expert, own = self._expert(weights)
            hidden, taps = self._vit.batch([generation.row.tensors for generation in group])
            branches = own or self._shared(weights.shared)
            logits = expert(*branches(hidden), taps)
            for generation, shares in zip(group, logits.float().softmax(1), strict=True):
                by_label = zip(expert.labels, shares.tolist(), strict=True)
                generation.outputs["probabilities"] = dict(by_label)
                generation.text = expert.labels[int(shares.argmax())]
                generation.tokens, generation.finish_reason = 1, "stop"

    def advance(self, generations: Sequence[Generation]) -> None:
        """A class is found in one step, so nothing is ever left to do."""

    @torch.inference_mode()
    def verify(self) -> None:
        vit = self._vit
        pixels = vit.pixels([Image.radial_gradient("L").convert("RGB")])
        expected = vit.model(pixels, **vit.options).last_hidden_state.float()
        found = vit.top.tokens(vit.below(pixels)[0]).float()
        if (found - expected).norm() > 1e-2 * expected.norm():
            raise vit.unsupported()

    def _read_expert(self, weights: Weights) -> tuple[Expert, Branches | None]:
        files = weights.read()
        expert = Expert.load(files).to(self._vit.device, self._vit.dtype)
        return expert, self._branches(files) if holds_branches(files) else None

    def _branches(self, files: Files) -> Branches:
        branches = Branches(self._vit.top)
        load_branches(branches, files)
        pack_linear_layers(branches.modules())
        return branches
