"""What encoding leaves of a training or test set: its encoded rows, and their features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cfr_ray.data.location import Location
from cfr_ray.routing.moments import Features, stack
from cfr_ray.runtime import cache
from cfr_ray.stages.encoded_rows import EncodedRows

_SAMPLED_SHARDS = 64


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
