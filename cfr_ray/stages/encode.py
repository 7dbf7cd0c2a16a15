"""Encoding: CPU tasks read and decode each shard's images, and feed them to the encoders."""

import math
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.shards import Shard
from cfr_ray.errors import CfrError
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context, Size
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.stages.describe import BackboneFacts, describe_backbone
from cfr_ray.stages.encoded_rows import ENTRY, EncodedRows, write_shard
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.stages.feed import feed

_SHARE_OF_FREE_SPACE = 0.7
_GB = 1e9
Encoder = Callable[[LoadedModel, Sequence[Sample]], list[Encoded]]


class Split(NamedTuple):
    rows: Rows
    training: bool
    backbone: bool = True
    """Without it, the rows get only their embedders' views."""
    encoder: Encoder | None = None
    """In place of the method's own."""
    rewrite: Callable[[Sample], Sample] | None = None
    """Applied to each sample first."""


def encode(
    context: Context,
    settings: Settings,
    title: str,
    splits: Sequence[Split],
    *,
    verify: bool = False,
    trains: bool = False,
    facts: BackboneFacts | None = None,
) -> list[EncodedSplit]:
    """Put every row through the embedders and the frozen backbone, and every image once.

    `verify` first checks that the method computes what the model itself does. `trains` says that
    weights will train on these rows. Pass the `facts` if you have them, which saves an encoder.
    """
    if not any(split.backbone or split.encoder for split in splits):
        every = [split.rows for split in splits]
        total = Size(sum(map(len, every)), sum(rows.distinct_images for rows in every))
        settings = context.executor.without_backbone(settings, total)
    images = sum(split.rows.distinct_images for split in splits if split.backbone)
    if images and not facts:
        facts = describe_backbone(context.executor, settings, images=True)
    image_bytes = facts.image_bytes if facts else 0
    room = _room_for_images(context, settings, images * image_bytes)
    work: list[tuple[Shard, _EncodeShard]] = []
    encoded, targets = [], []
    for rows, training, backbone, encoder, rewrite in splits:
        folder, shards = context.scratch / os.urandom(8).hex(), rows.shards()
        index = np.zeros(len(rows), ENTRY)
        encoded.append(EncodedSplit(EncodedRows(folder, index), [s.positions for s in shards]))
        for number, shard in enumerate(shards):
            size = image_bytes * shard.images * backbone
            room -= size if (fits := size <= room) else 0
            unit = _EncodeShard(folder, number, training, backbone, verify, fits, encoder, rewrite)
            work.append((shard, unit))
            verify &= not backbone
            targets.append((index, shard.positions))
    local = any(split.rows.local for split in splits)
    with context.progress.stage(title, sum(len(split.rows) for split in splits)) as advance:
        for at, entries in feed(context, settings, work, local=local, trains=trains):
            index, positions = targets[at]
            index[positions] = entries
            advance(len(entries))
    return encoded


@dataclass(frozen=True)
class _EncodeShard:
    folder: Location
    shard: int
    training: bool
    backbone: bool
    verify: bool
    fits: bool
    """Whether the cache has room for its encodings."""
    encoder: Encoder | None
    rewrite: Callable[[Sample], Sample] | None

    def __call__(self, model: LoadedModel, samples: list[Sample]) -> np.ndarray:
        samples = [*map(self.rewrite, samples)] if self.rewrite else samples
        rows, add_views = [Encoded({}) for _ in samples], None
        if self.encoder:
            rows = self.encoder(model, samples)
        elif self.backbone:
            runner = model.engine.runner
            if self.verify:
                runner.verify()
            if add_views := getattr(runner, "add_views", None):
                rows = runner.encode(samples, views=False, answers=self.training)
            else:
                rows = runner.encode(samples, answers=self.training)
        # The rows' tensors are written while the device computes their views.
        with ThreadPoolExecutor(1) as writer:
            instead = None if self.fits else samples
            entries = writer.submit(write_shard, self.folder, self.shard, rows, instead)
            if add_views:
                add_views(rows)
            embedded = model.embedders.views(samples)
        for sample, row, views in zip(samples, rows, embedded, strict=True):
            row.features |= views
            if not all(np.isfinite(vector).all() for vector in row.features.values()):
                raise CfrError(f"{sample.place}: its features are not finite.")
        cache.save(self.folder / f"{self.shard}.features", [row.features for row in rows])
        return entries.result()


def _room_for_images(context: Context, settings: Settings, needed: int) -> float:
    """The bytes that the cache has for encoded images. It says so if they need much of that."""
    room = _room(context.scratch, settings)
    if needed > min(room, _GB):
        text = f"The encoded images need about {needed / _GB:.3g} GB of cache"
        if needed > room:
            text += f". Those beyond {room / _GB:.3g} GB (cache.max_gb) are encoded again"
        context.progress.note(f"{text}.")
    return room


def _room(scratch: Location, settings: Settings) -> float:
    if settings.cache.max_gb is not None:
        return settings.cache.max_gb * _GB
    if scratch.scheme:
        return math.inf
    nearest = next(folder for folder in Path(scratch.path).parents if folder.exists())
    return _SHARE_OF_FREE_SPACE * shutil.disk_usage(nearest).free
