"""The memory that holds every row's keys and values, and the passes that fill it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from cfr_ray.inference.paged_attention import Layout, use_paged_attention
from cfr_ray.inference.pages import PAGE, CachedRow, Chunk, Pages, pages_for
from cfr_ray.inference.to_device import to_device
from cfr_ray.models.hardware import free_bytes
from cfr_ray.models.language_model import Inputs, LanguageModel

_SHARE_OF_FREE_MEMORY = 0.5

Past = list[tuple[Tensor, Tensor]]
"""One row's keys and values in each layer, both [heads, tokens, size]."""


def past_of(cache: DynamicCache, row: int, tokens: slice) -> Past:
    return [(layer.keys[row, :, tokens], layer.values[row, :, tokens]) for layer in cache.layers]


class KvCache:
    """Its `pages` are the token budget. Memory that no row has touched costs nothing on a CPU."""

    def __init__(self, model: LanguageModel, tokens: int | None, least: int, most: int) -> None:
        """Without `tokens`, it takes a share of the free memory, within these bounds."""
        self._model = model
        model.hidden(
            model.inputs([{"ids": torch.zeros(1, dtype=torch.long)}]), own := DynamicCache()
        )
        layers, keys = len(own.layers), own.layers[0].keys[0, :, 0]
        fitting = int(_SHARE_OF_FREE_MEMORY * free_bytes(keys.device) / (2 * layers * keys.nbytes))
        self.pages = Pages(pages_for(max(least, tokens or min(most, fitting))))
        self.spare_page = self.pages.count
        """No row gets it, so padding may write there."""
        self._pool = keys.new_empty(layers, self.pages.count + 1, PAGE, 2, *keys.shape)
        """[layers, pages, PAGE, 2, heads, size]."""
        use_paged_attention(model.decoder)

    def hidden(self, inputs: Inputs, chunks: Sequence[Chunk], *, in_place: bool = False) -> Tensor:
        """Read these chunks, given end to end in one row. Until `commit`, it may be done again.

        With `in_place`, the rows that decode use the attention kernel.
        """
        self.grow(chunks)
        layout = Layout.of(chunks, inputs.ahead, self._pool.device, in_place=in_place)
        return self.run(inputs, layout)

    def grow(self, chunks: Sequence[Chunk]) -> None:
        """Give the rows the pages that these chunks need."""
        if new := [page for chunk in chunks for page in self.pages.grow(*chunk)]:
            index = to_device(new, np.int64, self._pool.device)
            self._pool.index_fill_(1, index, 0)  # Masking an old NaN would not hide it.

    def run(self, inputs: Inputs, layout: Layout) -> Tensor:
        """Return the hidden states of a pass whose rows have their pages."""
        no_mask = inputs.embeds.new_zeros(1, 1, 1, 1)  # Or transformers would build one.
        options = {"position_ids": layout.positions[None], "attention_mask": no_mask}
        return self._model.hidden(inputs, paged=(self._pool, layout), **options)[0]

    def commit(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            self.pages.filled(*chunk)

    def offer(self, row: CachedRow, past: Past) -> None:
        """Keep the full pages of a prompt that was read elsewhere, until their room is needed."""
        start = self.pages.skip_known(row)
        tokens = (len(row.labels) - start) // PAGE * PAGE
        if new := self.pages.grow(row, tokens):
            states = torch.stack([torch.stack(pair)[:, :, start : start + tokens] for pair in past])
            self._pool[:, new] = states.permute(0, 3, 1, 2, 4).unflatten(1, (-1, PAGE))
            self.pages.filled(row, tokens)
        self.pages.release(row.pages)
