"""The keys and values of a batch whose rows join and leave between steps."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import DynamicCache

Past = list[tuple[Tensor, Tensor]]
"""One row's keys and values in each layer, both [heads, tokens, size]."""


def past_of(cache: DynamicCache, row: int, tokens: slice) -> Past:
    return [(layer.keys[row, :, tokens], layer.values[row, :, tokens]) for layer in cache.layers]


class BatchCache:
    """Rows end at the same column, and shorter ones are padded on the left."""

    def __init__(self) -> None:
        self.cache = DynamicCache()
        self.lengths: list[int] = []

    def join(self, newcomers: Sequence[Past]) -> None:
        lengths = self.lengths + [past[0][0].shape[1] for past in newcomers]
        width = max(lengths)
        joined = DynamicCache()
        for index in range(len(newcomers[0])):
            pair = []
            for half, kind in enumerate(("keys", "values")):
                rows = [past[index][half] for past in newcomers]
                heads, _, size = rows[0].shape
                merged = rows[0].new_zeros(len(lengths), heads, width, size)
                if self.lengths:
                    old = getattr(self.cache.layers[index], kind)
                    merged[: len(old), :, width - old.shape[2] :] = old
                for row, states in enumerate(rows, len(self.lengths)):
                    merged[row, :, width - states.shape[1] :] = states
                pair.append(merged)
            joined.update(pair[0], pair[1], index)
        self.cache, self.lengths = joined, lengths

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the columns that only they used."""
        self.lengths = [self.lengths[row] for row in rows]
        if not rows:
            self.cache = DynamicCache()
            return
        width = max(self.lengths)
        for layer in self.cache.layers:
            layer.keys = layer.keys[rows, :, -width:]
            layer.values = layer.values[rows, :, -width:]

    def step(self, device: torch.device, tokens: int = 1) -> dict[str, Tensor]:
        """Count more tokens in each row, and return their mask and positions."""
        lengths = torch.tensor(self.lengths, device=device)[:, None]
        width = max(self.lengths)
        self.lengths = [length + tokens for length in self.lengths]
        mask = torch.arange(width + tokens, device=device) >= width - lengths
        positions = lengths + torch.arange(tokens, device=device)
        return {"attention_mask": mask, "position_ids": positions}

    def rows(self) -> list[Past]:
        return [past_of(self.cache, row, slice(-n, None)) for row, n in enumerate(self.lengths)]
