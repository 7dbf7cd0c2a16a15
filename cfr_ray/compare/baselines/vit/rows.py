"""The forms of an image's row. A class's name gains its domain's, since no domain is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cfr_ray.compare.baselines.base import Form, Loaded
from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.methods.lear.runner import encode_images
from cfr_ray.models.hardware import inference_dtype
from cfr_ray.models.vit import Vit

Encode = Callable[[Sequence[Sample], Vit], list[Encoded]]
_LOADED: dict[str, Vit] = {}


def load_vit(settings: Settings, device: torch.device, dtype: torch.dtype | None = None) -> Vit:
    """On a CPU, the last one is kept. No baseline changes it."""
    dtype = dtype or inference_dtype(settings.backbone.dtype, device)
    if device.type != "cpu":
        return Vit(settings, device, dtype)
    lear = settings.lear
    if (
        key := repr((settings.backbone, lear.blocks, lear.pooling, lear.taps, dtype))
    ) not in _LOADED:
        _LOADED.clear()
        _LOADED[key] = Vit(settings, device, dtype)
    return _LOADED[key]


def class_of(domain: str, sample: Sample) -> str:
    return f"{domain}/{sample.answers[0]}"


def bytes_of(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


@torch.no_grad()
def below_the_top(samples: Sequence[Sample], vit: Vit) -> list[Encoded]:
    """As for LEAR: the output of the frozen blocks. `digest` tells one image from another."""
    rows = encode_images(samples, vit, answers=True)
    for row, sample in zip(rows, samples, strict=True):
        row.tensors["digest"] = _bytes(sample.images[0].digest)
    return rows


@torch.no_grad()
def before_all_blocks(samples: Sequence[Sample], vit: Vit) -> list[Encoded]:
    """The embedded patches, and as `query` the frozen model's class token."""
    pixels = vit.pixels([sample.images[0].load() for sample in samples])
    queries = vit.top.tokens(vit.below(pixels)[0])[:, 0]
    tokens = vit.model.embeddings(pixels, **vit.options)
    return [
        Encoded({"tokens": own, "query": query, "label": _bytes(sample.answers[0].encode())})
        for own, query, sample in zip(tokens, queries, samples, strict=True)
    ]


def form_of(encode: Encode, settings: Settings) -> Form:
    return Form(encode.__name__, _with_its_domain, partial(_encode, encode, settings))


def _encode(
    encode: Encode, settings: Settings, model: Loaded, samples: Sequence[Sample]
) -> list[Encoded]:
    vit, size = load_vit(settings, model.device), settings.encode.batch_size
    return [row for at in range(0, len(samples), size) for row in encode(samples[at:][:size], vit)]


def _with_its_domain(domain: str, sample: Sample) -> Sample:
    return replace(sample, answers=(class_of(domain, sample),))


def _bytes(data: bytes) -> Tensor:
    return torch.tensor([*data], dtype=torch.uint8)
