"""Encoding: CPU tasks read and decode each shard's images, and feed them to the encoders."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.shards import Shard
from cfr_ray.errors import CfrError
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.stages.encoded_rows import ENTRY, EncodedRows, write_shard
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.stages.feed import feed

_SHARE_OF_FREE_SPACE = 0.7
_GB = 1e9


def encode(
    context: Context,
    settings: Settings,
    title: str,
    splits: Sequence[tuple[Rows, bool]],
    *,
    verify: bool = False,
) -> list[EncodedSplit]:
    """Put every row through the frozen backbone, and every image through it once.

    Each split is its rows, and whether they train. `verify` first checks that the method computes
    what the model itself does.
    """
    image_bytes, room = _space(context, settings, sum(rows.distinct_images for rows, _ in splits))
    work: list[tuple[Shard, _EncodeShard]] = []
    encoded, targets = [], []
    for rows, training in splits:
        folder, shards = context.scratch / os.urandom(8).hex(), rows.shards()
        index = np.zeros(len(rows), ENTRY)
        encoded.append(EncodedSplit(EncodedRows(folder, index), [s.positions for s in shards]))
        for number, shard in enumerate(shards):
            size = image_bytes * shard.images
            room -= size if (fits := size <= room) else 0
            work.append((shard, _EncodeShard(folder, number, training, verify and not work, fits)))
            targets.append((index, shard.positions))
    local = any(rows.local for rows, _ in splits)
    with context.progress.stage(title, sum(len(rows) for rows, _ in splits)) as advance:
        for unit, entries in feed(context, settings, work, local=local):
            index, positions = targets[unit]
            index[positions] = entries
            advance(len(entries))
    return encoded


@dataclass(frozen=True)
class _EncodeShard:
    folder: Location
    shard: int
    training: bool
    verify: bool
    fits: bool
    """Whether the cache has room for its encodings."""

    def __call__(self, model: LoadedModel, samples: list[Sample]) -> np.ndarray:
        runner = model.engine.runner
        if self.verify:
            runner.verify()
        rows = runner.encode(samples, answers=self.training)
        for sample, row in zip(samples, rows, strict=True):
            if not all(np.isfinite(vector).all() for vector in row.features.values()):
                raise CfrError(f"{sample.place}: the backbone's features are not finite.")
        cache.save(self.folder / f"{self.shard}.features", [row.features for row in rows])
        return write_shard(self.folder, self.shard, rows, None if self.fits else samples)


class _ImageBytes:
    def run(self, model: LoadedModel) -> int:
        return model.method.image_bytes(model.device)


def _space(context: Context, settings: Settings, images: int) -> tuple[int, float]:
    """The bytes that an encoded image takes, and those that all of them may."""
    if not images:
        return 0, 0
    (each,) = context.executor.stream(settings, [_ImageBytes()])
    room = _room(context.scratch, settings)
    if images * each > min(room, _GB):
        text = f"The encoded images need about {images * each / _GB:.3g} GB of cache"
        if images * each > room:
            text += f". Those beyond {room / _GB:.3g} GB (cache.max_gb) are encoded again"
        context.progress.note(f"{text}.")
    return each, room


def _room(scratch: Location, settings: Settings) -> float:
    if settings.cache.max_gb is not None:
        return settings.cache.max_gb * _GB
    if scratch.scheme:
        return math.inf
    nearest = next(folder for folder in Path(scratch.path).parents if folder.exists())
    return _SHARE_OF_FREE_SPACE * shutil.disk_usage(nearest).free
