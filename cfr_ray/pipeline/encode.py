"""Stage 1: every row through the frozen backbone, and every image through it once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.engine import Engine
from cfr_ray.errors import CfrError
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.encoded_rows import ENTRY, EncodedRows, write_shard
from cfr_ray.pipeline.pool import stream
from cfr_ray.routing.moments import Features, stack
from cfr_ray.settings import Settings

_SAMPLED_SHARDS = 64


@dataclass(frozen=True)
class EncodeShard:
    folder: Location
    shard: int
    training: bool
    verify: bool

    def run(self, engine: Engine) -> np.ndarray:
        if self.verify:
            engine.runner.verify()
        samples = cache.load(self.folder / f"{self.shard}.samples")
        rows = engine.runner.encode(samples, answers=self.training)
        for sample, row in zip(samples, rows, strict=True):
            if not all(np.isfinite(vector).all() for vector in row.features.values()):
                raise CfrError(f"{sample.place}: the backbone's features are not finite.")
        cache.save(self.folder / f"{self.shard}.features", [row.features for row in rows])
        return write_shard(self.folder, self.shard, rows)


@dataclass(frozen=True)
class EncodedSplit:
    rows: EncodedRows
    shards: list[np.ndarray]
    """The positions of each shard's rows."""

    def feature_files(self) -> list[Location]:
        return [self.rows.folder / f"{shard}.features" for shard in range(len(self.shards))]

    def sample(self) -> tuple[list[Location], np.ndarray]:
        """The feature files of some shards spread over the split, and their rows' positions."""
        step = math.ceil(len(self.shards) / _SAMPLED_SHARDS)
        return self.feature_files()[::step], np.concatenate(self.shards[::step])

    def features(self) -> Features:
        """Every row's features, in row order."""
        by_shard = read_features(self.feature_files())
        order = np.argsort(np.concatenate(self.shards))
        return {view: features[order] for view, features in by_shard.items()}


def read_features(files: Sequence[Location]) -> Features:
    return stack([row for file in files for row in cache.load(file)])


def encode(
    settings: Settings,
    splits: Sequence[tuple[Rows, bool]],
    scratch: Location,
    advance: Callable[[int], None],
    *,
    verify: bool = False,
) -> list[EncodedSplit]:
    """Each split is its rows, and whether they train.

    `verify` first checks that the method computes what the model itself does.
    """
    work: list[EncodeShard] = []
    encoded: list[EncodedSplit] = []
    targets = []
    for rows, training in splits:
        folder = scratch / f"{'train' if training else 'test'}{len(encoded)}"
        encoded.append(split := EncodedSplit(EncodedRows(folder, np.zeros(len(rows), ENTRY)), []))
        for number, shard in enumerate(rows.shards()):
            cache.save(folder / f"{number}.samples", [sample for _, sample in shard])
            split.shards.append(np.array([position for position, _ in shard]))
            work.append(EncodeShard(folder, number, training, verify and not work))
            targets.append((split.rows.index, split.shards[-1]))
    for unit, entries in stream(settings, work):
        index, positions = targets[unit]
        index[positions] = entries
        advance(len(entries))
    return encoded
