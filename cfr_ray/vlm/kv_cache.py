"""The keys and values of a batch whose rows join and leave between steps."""

import torch
from torch import Tensor
from transformers import DynamicCache


class BatchCache:
    """Rows end at the same column, and shorter ones are padded on the left."""

    def __init__(self) -> None:
        self.cache = DynamicCache()
        self.lengths: list[int] = []

    def join(self, newcomers: list[tuple[DynamicCache, list[int]]]) -> None:
        """Append the rows of prefill passes, each padded on the right, with their lengths."""
        lengths = self.lengths + [length for _, group in newcomers for length in group]
        width = max(lengths)
        joined = DynamicCache()
        for index in range(len(newcomers[0][0].layers)):
            pair = []
            for kind in ("keys", "values"):
                rows = [
                    states[:, :length]
                    for cache, group in newcomers
                    for states, length in zip(
                        getattr(cache.layers[index], kind), group, strict=True
                    )
                ]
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

    def step(self, device: torch.device) -> dict[str, Tensor]:
        """Count one more token in each row, and return its mask and positions."""
        lengths = torch.tensor(self.lengths, device=device)[:, None]
        width = max(self.lengths)
        self.lengths = [length + 1 for length in self.lengths]
        mask = torch.arange(width + 1, device=device) >= width - lengths
        return {"attention_mask": mask, "position_ids": lengths}
