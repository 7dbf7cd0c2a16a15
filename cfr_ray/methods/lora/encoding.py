"""Samples to encoded rows, and rows to the features that the router reads."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import DynamicCache

from cfr_ray.data.encoded import Encoded
from cfr_ray.inference.kv_cache import Past, past_of
from cfr_ray.models.backbone import Backbone, Pixels
from cfr_ray.models.families.family import Seen
from cfr_ray.models.language_model import LanguageModel, image_tensors, images_of
from cfr_ray.models.read_ahead import read_ahead

if TYPE_CHECKING:
    from cfr_ray.data.images import Picture
    from cfr_ray.data.sample import Sample
    from cfr_ray.models.prompts.prompter import Prompter

# Early layers hold the words and later ones the meaning. Stored moments depend on this list.
DEPTHS = (0, 0.07, 0.13, 0.27, 0.4, 0.53, 0.67, 0.83, 1)


def encode_rows(
    samples: Sequence[Sample],
    prompter: Prompter,
    backbone: Backbone,
    batch_size: int,
    *,
    answers: bool,
    see: Callable[[Mapping[bytes, Pixels]], dict[bytes, Seen]] | None = None,
) -> list[Encoded]:
    """Tokenise samples, and run the vision tower, or `see`, once for each distinct image."""
    pictures = {digest: picture for sample in samples for digest, picture in _pictures(sample)}
    images = (picture.load() for picture in pictures.values())
    prepared = read_ahead(prompter.pixels, images, batch_size, backbone.device)
    by_digest = zip(pictures, prepared, strict=True)
    ids: dict[bytes, list[int]] = {}
    seen: dict[bytes, Seen] = {}
    while batch := dict(islice(by_digest, batch_size)):
        ids.update((digest, pixels.ids) for digest, pixels in batch.items())
        seen.update(see(batch) if see else zip(batch, backbone.see([*batch.values()]), strict=True))
    rows = [_row(sample, prompter, ids, answers=answers) for sample in samples]
    for row in rows:
        row.tensors |= image_tensors([seen[digest] for digest, _ in row.images])
    return rows


def tokenised(sample: Sample, prompter: Prompter) -> Encoded:
    """A prompt whose images are still `unseen`."""
    pictures = dict(_pictures(sample))
    unseen = {digest: prompter.pixels(picture.load()) for digest, picture in pictures.items()}
    ids = {digest: pixels.ids for digest, pixels in unseen.items()}
    return replace(_row(sample, prompter, ids, answers=False), unseen=unseen)


def _pictures(sample: Sample) -> list[tuple[bytes, Picture]]:
    """Return its images, each with the digest under which it is cached."""
    return [(picture.digest + sample.cache_salt.encode(), picture) for picture in sample.images]


def _row(
    sample: Sample, prompter: Prompter, image_ids: dict[bytes, list[int]], *, answers: bool
) -> Encoded:
    digests = [digest for digest, _ in _pictures(sample)]
    tokens = prompter.tokens(sample, [image_ids[digest] for digest in digests], answers=answers)
    tensors = {"ids": torch.tensor(tokens.ids), "words": torch.tensor(tokens.words)}
    if answers:
        tensors["learned"] = torch.tensor(tokens.learned)
    images = tuple((d, image_ids[d].count(prompter.config.image_token_id)) for d in digests)
    return Encoded(
        tensors,
        length=len(tokens.ids),
        targets=sum(tokens.learned),
        images=images,
        raw=sample.raw,
        cache_salt=sample.cache_salt,
    )


def prompt_of(row: Encoded) -> Encoded:
    """The row without its answer, if it was encoded for training."""
    if "learned" not in row.tensors:
        return row
    length = len(row.tensors["words"])
    return replace(row, tensors={**row.tensors, "ids": row.tensors["ids"][:length]}, length=length)


def add_features(
    rows: Sequence[Encoded],
    model: LanguageModel,
    batch_size: int,
    keep_past: Callable[[Encoded, Past], None] | None = None,
) -> None:
    """Pool each prompt into its views. Every adapter must be off."""
    began = time.perf_counter()
    by_length = sorted(rows, key=lambda row: row.length)
    views = []
    for start in range(0, len(rows), batch_size):
        batch = by_length[start : start + batch_size]
        prompts = [prompt_of(row).tensors for row in batch]
        cache = DynamicCache() if keep_past else None
        layers = model.layers(model.inputs(prompts), DEPTHS, cache)
        for index, (row, prompt) in enumerate(zip(batch, prompts, strict=True)):
            states = torch.stack([layer[index, : len(prompt["ids"])] for layer in layers])
            patches = [image["patches"] for image in images_of(prompt)]
            views.append(_views(states, prompt["words"], patches))
            if keep_past:
                keep_past(row, past_of(cache, index, slice(row.length)))
    for row, own in zip(by_length, views, strict=True):  # Only now does the host wait for them.
        row.features |= _on_host(own)
    for row in rows:
        row.pooling_seconds = time.perf_counter() - began


def pooled(states: Tensor, words: Tensor, patches: Sequence[Tensor]) -> dict[str, np.ndarray]:
    """A prompt's views, from its states at `DEPTHS`.

    `prompt` is the paper's: the mean of the last hidden states. `text` is the mean direction of
    the user's words over several depths, and `image` that of the vision tower's output.
    """
    return _on_host(_views(states, words, patches))


def _views(states: Tensor, words: Tensor, patches: Sequence[Tensor]) -> dict[str, Tensor]:
    places = words.nonzero()[:, 0].to(states.device, non_blocking=True)
    directions = normalize(states[:, places].float(), dim=2)
    views = {
        "prompt": states[-1].float().mean(0),
        "text": normalize(directions.mean((0, 1)), dim=0),
    }
    if patches:
        together = torch.cat([each.flatten(0, -2) for each in patches]).float()
        views["image"] = normalize(together.mean(0), dim=0)
    return views


def _on_host(views: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {view: vector.cpu().numpy() for view, vector in views.items()}
