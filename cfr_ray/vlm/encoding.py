"""Samples to encoded rows, and rows to the features that the router reads."""

import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cfr_ray.data.sample import Sample
from cfr_ray.method import Encoded
from cfr_ray.vlm.backbone import Backbone, LanguageModel
from cfr_ray.vlm.prompts import Prompter


def encode_rows(
    samples: Sequence[Sample],
    prompter: Prompter,
    backbone: Backbone,
    *,
    batch_size: int,
    answers: bool,
) -> list[Encoded]:
    """Tokenise samples, and run the vision tower once for each distinct image."""
    digests = [[picture.digest for picture in sample.images] for sample in samples]
    pictures = {
        digest: picture
        for sample, row_digests in zip(samples, digests, strict=True)
        for digest, picture in zip(row_digests, sample.images, strict=True)
    }
    distinct = list(pictures)
    ids: dict[bytes, list[int]] = {}
    seen: dict[bytes, Tensor] = {}
    for start in range(0, len(distinct), batch_size):
        batch = {d: prompter.pixels(pictures[d].load()) for d in distinct[start:][:batch_size]}
        ids.update((digest, pixels.ids) for digest, pixels in batch.items())
        seen.update(zip(batch, backbone.see(list(batch.values())), strict=True))

    rows = []
    for sample, row_digests in zip(samples, digests, strict=True):
        tokens = prompter.tokens(sample, [ids[d] for d in row_digests], answers=answers)
        tensors = {f"image{index}": seen[digest] for index, digest in enumerate(row_digests)}
        tensors["ids"] = torch.tensor(tokens.ids)
        if answers:
            tensors["learned"] = torch.tensor(tokens.learned)
            tensors["prompt_length"] = torch.tensor(tokens.prompt_length)
        rows.append(Encoded(tensors, length=len(tokens.ids), targets=sum(tokens.learned)))
    return rows


def add_features(rows: Sequence[Encoded], model: LanguageModel, batch_size: int) -> None:
    """Pool the last hidden states over each prompt. Every adapter must be off."""
    began = time.perf_counter()
    by_length = sorted(rows, key=lambda row: row.length)
    for start in range(0, len(rows), batch_size):
        batch = by_length[start : start + batch_size]
        prompts = [
            {**row.tensors, "ids": row.tensors["ids"][: row.tensors.get("prompt_length")]}
            for row in batch
        ]
        hidden = model.hidden(model.embed(prompts))
        for row, prompt, states in zip(batch, prompts, hidden, strict=True):
            is_image = prompt["ids"].to(states.device) == model.image_token_id
            states = states[: len(is_image)].float()
            row.features["prompt"] = _mean(states)
            if is_image.any():
                row.features["image"] = _mean(states[is_image])
    for row in rows:
        row.pooling_seconds = time.perf_counter() - began


def _mean(states: Tensor) -> np.ndarray:
    return states.mean(0).cpu().numpy()
