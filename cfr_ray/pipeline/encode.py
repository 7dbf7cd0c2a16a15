"""Stage 1: every row through the frozen backbone, and every image through it once."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.engine import Engine
from cfr_ray.errors import CfrError
from cfr_ray.method import Method
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.encoded_rows import ENTRY, EncodedRows, write_shard
from cfr_ray.pipeline.encoded_split import EncodedSplit
from cfr_ray.pipeline.pool import stream
from cfr_ray.progress import Progress
from cfr_ray.settings import Settings
from cfr_ray.workers import Workers

_SHARE_OF_FREE_SPACE = 0.7
_GB = 1e9


@dataclass(frozen=True)
class EncodeShard:
    folder: Location
    shard: int
    training: bool
    verify: bool
    fits: bool
    """Whether the cache has room for its encodings."""

    def run(self, engine: Engine) -> np.ndarray:
        if self.verify:
            engine.runner.verify()
        samples = cache.load(self.folder / f"{self.shard}.samples")
        rows = engine.runner.encode(samples, answers=self.training)
        for sample, row in zip(samples, rows, strict=True):
            if not all(np.isfinite(vector).all() for vector in row.features.values()):
                raise CfrError(f"{sample.place}: the backbone's features are not finite.")
        cache.save(self.folder / f"{self.shard}.features", [row.features for row in rows])
        return write_shard(self.folder, self.shard, rows, None if self.fits else samples)


@dataclass(frozen=True)
class Encoder:
    settings: Settings
    method: Method
    scratch: Location
    progress: Progress

    def encode(
        self, title: str, splits: Sequence[tuple[Rows, bool]], *, verify: bool = False
    ) -> list[EncodedSplit]:
        """Each split is its rows, and whether they train.

        `verify` first checks that the method computes what the model itself does.
        """
        image_bytes, room = self._space([rows for rows, _ in splits])
        work: list[EncodeShard] = []
        encoded: list[EncodedSplit] = []
        targets = []
        with self.progress.stage(title, sum(len(rows) for rows, _ in splits)) as advance:
            for rows, training in splits:
                folder = self.scratch / f"{'train' if training else 'test'}{len(encoded)}"
                split = EncodedSplit(EncodedRows(folder, np.zeros(len(rows), ENTRY)), [])
                encoded.append(split)
                for number, shard in enumerate(rows.shards()):
                    cache.save(folder / f"{number}.samples", [sample for _, sample in shard])
                    split.shards.append(np.array([position for position, _ in shard]))
                    size = image_bytes * rows.take(split.shards[-1]).distinct_images
                    room -= size if (fits := size <= room) else 0
                    work.append(EncodeShard(folder, number, training, verify and not work, fits))
                    targets.append((split.rows.index, split.shards[-1]))
            for unit, entries in stream(self.settings, work):
                index, positions = targets[unit]
                index[positions] = entries
                advance(len(entries))
        return encoded

    def _space(self, splits: Sequence[Rows]) -> tuple[int, float]:
        """The bytes that an encoded image takes, and those that all of them may."""
        if not (images := sum(rows.distinct_images for rows in splits)):
            return 0, 0
        settings = self.settings
        on_gpu = bool(Workers.plan(settings, 1, "encode.workers").gpus)
        each, room = self.method.image_bytes(on_gpu=on_gpu), self._room()
        if images * each > min(room, _GB):
            text = f"The encoded images need about {images * each / _GB:.3g} GB of cache"
            if images * each > room:
                text += f". Those beyond {room / _GB:.3g} GB (cache.max_gb) are encoded again"
            self.progress.note(f"{text}.")
        return each, room

    def _room(self) -> float:
        if self.settings.cache.max_gb is not None:
            return self.settings.cache.max_gb * _GB
        if self.scratch.scheme:
            return math.inf
        nearest = next(folder for folder in Path(self.scratch.path).parents if folder.exists())
        return _SHARE_OF_FREE_SPACE * shutil.disk_usage(nearest).free
