"""What encoding leaves of a training or test set: its encoded rows, and their features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from cfr_ray.data.location import Location
from cfr_ray.routing.groups import MOST_ANSWERS
from cfr_ray.routing.moments import Features, stack
from cfr_ray.runtime import cache
from cfr_ray.stages.encoded_rows import EncodedRows

_SAMPLED_SHARDS, _SAMPLED_ROWS, _ROWS_AN_ANSWER = 256, 12_000, 5


@dataclass(frozen=True)
class SomeRows:
    """Rows of a split, whose features any process can read."""

    files: Sequence[Location]
    kept: Sequence[np.ndarray]
    """For each file, a mask of its rows."""
    positions: np.ndarray
    """In the split."""

    def features(self) -> Features:
        pairs = zip(map(cache.load, self.files), self.kept, strict=True)
        return stack([row for rows, kept in pairs for row in compress(rows, kept)])


@dataclass(frozen=True)
class EncodedSplit:
    rows: EncodedRows
    shards: list[np.ndarray]
    """The positions of each shard's rows."""

    def parts(self, mask: np.ndarray, shards_a_part: int) -> list[SomeRows]:
        """The rows of a mask, cut by their shards. No part is empty."""
        numbers = [number for number, shard in enumerate(self.shards) if mask[shard].any()]
        return [
            SomeRows(
                [self.rows.folder / f"{number}.features" for number in own],
                [mask[self.shards[number]] for number in own],
                np.concatenate([self.shards[n][mask[self.shards[n]]] for n in own]),
            )
            for at in range(0, len(numbers), shards_a_part)
            for own in [numbers[at : at + shards_a_part]]
        ]

    def sample(self, labels: np.ndarray | None = None) -> SomeRows:
        """All rows or, of many, some thousands from all over the split.

        Each answer of these `labels` is among them, even in a file that is sorted by answer.
        """
        mask = np.zeros(len(self.rows), bool)
        shards = self.shards[:: math.ceil(len(self.shards) / _SAMPLED_SHARDS)]
        share = _SAMPLED_ROWS / sum(map(len, shards))
        for shard in shards:
            mask[shard[: math.ceil(share * len(shard))]] = True
        if labels is not None and labels.max() < MOST_ANSWERS:
            order = np.argsort(labels, kind="stable")
            rank = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
            mask[order[rank < _ROWS_AN_ANSWER]] = True
        return self.parts(mask, len(self.shards))[0]

    def features(self) -> Features:
        """Every row's features, in row order."""
        (every,) = self.parts(np.ones(len(self.rows), bool), len(self.shards))
        order = np.argsort(every.positions)
        return {view: features[order] for view, features in every.features().items()}
