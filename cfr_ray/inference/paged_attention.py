"""The attention that writes and reads keys and values in pages.

A pass holds the tokens of all its rows end to end, with no padding: one token of each running
answer, and chunks of prompts. Only attention has to tell the rows apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from cfr_ray.inference.pages import CachedRow, Chunk
from cfr_ray.models.language_model import attention_mask

_NAME = "cfr_paged"
_PADDING = 8
"""Pages by which a row may be padded in any case, to share an attention call with longer ones."""


class _Layer(NamedTuple):
    """What attention is given in one layer."""

    query: Tensor
    """[query heads, tokens, size]."""
    new: Tensor
    """The pass's own keys and values, [tokens, 2, heads, size]."""
    pages: Tensor
    """[pages, PAGE, 2, heads, size]."""
    scale: float
    window: int | None


@dataclass
class Decoding:
    """The first rows of a pass, with one token each. On a GPU, they read their pages in place."""

    table: Tensor
    """Each row's pages, [rows, pages]. Those past its length are ignored."""
    lengths: Tensor
    """With the new token."""

    def attend(self, layer: _Layer) -> Tensor:
        """Return [rows, query heads, size]."""
        query = layer.query[:, : len(self.lengths)].transpose(0, 1)
        attend = attend_to_copies
        if query.is_cuda:
            from cfr_ray.inference.attention_kernel import attend
        return attend(query, layer.pages, self.table, self.lengths, layer.scale, layer.window)


def attend_to_copies(
    query: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, scale: float, window: int | None
) -> Tensor:
    """Compute what `attention_kernel.attend` does, in plain torch and on any device."""
    held = pages[table].flatten(1, 2)
    back = lengths[:, None] - 1 - torch.arange(held.shape[1], device=held.device)
    is_seen = (back >= 0) & (back < (window or held.shape[1]))
    held = held.where(is_seen[..., None, None, None], 0)  # A mask would not hide an old NaN.
    keys, values = held.permute(2, 0, 3, 1, 4).unbind()
    queries = query.unflatten(1, (keys.shape[1], -1))
    out = scaled_dot_product_attention(queries, keys, values, is_seen[:, None, None], scale=scale)
    return out.flatten(1, 2)


@dataclass
class _Group:
    """Adjacent chunks of one length, which share an attention call."""

    tokens: slice
    places: Tensor
    """Of each token in its row: [rows, tokens], like `ahead`."""
    ahead: Tensor
    table: Tensor
    """Each row's pages in turn, padded to one count."""
    is_causal: bool
    """Whether its rows have no cached prefix, and no token sees a later one."""
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def attend(self, layer: _Layer) -> Tensor:
        """Return [tokens, query heads, size]."""
        fits_window = layer.window is None or self.places.shape[1] <= layer.window
        return self._causal(layer) if self.is_causal and fits_window else self._masked(layer)

    def _causal(self, layer: _Layer) -> Tensor:
        """With no mask, torch takes its flash kernel."""
        queries = layer.query[:, self.tokens].unflatten(1, self.places.shape).transpose(0, 1)
        new = layer.new[self.tokens].unflatten(0, self.places.shape).permute(2, 0, 3, 1, 4)
        if not new.is_cpu:  # Given grouped heads, a GPU with no flash kernel builds all the scores.
            new = new.repeat_interleave(queries.shape[1] // new.shape[2], 2)
        out = scaled_dot_product_attention(
            queries, new[0], new[1], is_causal=True, scale=layer.scale, enable_gqa=new.is_cpu
        )
        return out.transpose(1, 2).flatten(0, 1)

    def _masked(self, layer: _Layer) -> Tensor:
        query, _, pages, scale, window = layer
        (rows, tokens), (heads, size) = self.places.shape, pages.shape[-2:]
        held = pages.index_select(0, self.table).view(rows, -1, 2, heads, size)
        keys, values = held.permute(2, 0, 3, 1, 4).unbind()
        # The query heads that share a key head go in as more queries, so no key is repeated.
        queries = (
            query[:, self.tokens].reshape(heads, -1, rows, tokens, size).permute(2, 0, 1, 3, 4)
        )
        if window not in self.masks:
            mask = attention_mask(self.places, self.ahead, held.shape[1], window, query)
            self.masks[window] = mask.repeat(1, 1, queries.shape[2], 1)
        out = scaled_dot_product_attention(
            queries.flatten(2, 3), keys, values, self.masks[window], scale=scale
        )
        return (
            out.unflatten(2, (-1, tokens)).permute(0, 3, 1, 2, 4).reshape(rows * tokens, -1, size)
        )


@dataclass
class Layout:
    """Where a pass's tokens are in their rows and in the cache, and which attend together."""

    positions: Tensor
    slots: Tensor
    groups: Sequence[Decoding | _Group]

    @classmethod
    def of(
        cls, chunks: Sequence[Chunk], ahead: Tensor | None, device: torch.device, *, in_place: bool
    ) -> Self:
        """Lay out these chunks. With `in_place`, the first ones of one token are `Decoding`."""
        pairs = [(row, at) for row, tokens in chunks for at in range(row.read, row.read + tokens)]
        places = torch.tensor([at for _, at in pairs], device=device)
        slots = torch.tensor([row.slot(at) for row, at in pairs], device=device)
        further = torch.zeros_like(places) if ahead is None else ahead[0]
        singles = [row for row, _ in takewhile(lambda c: in_place and c.tokens == 1, chunks)]
        groups, start = list[Decoding | _Group](), len(singles)
        if singles:
            groups.append(Decoding(_table(singles, device), places[:start] + 1))
        for group in _grouped(chunks[start:]):
            rows = [row for row, _ in group]
            tokens = slice(start, start := start + len(group) * group[0].tokens)
            own, seen = (each[tokens].view(len(group), -1) for each in (places, further))
            is_causal = ahead is None and not rows[0].read
            groups.append(_Group(tokens, own, seen, _table(rows, device).flatten(), is_causal))
        return cls(places, slots, groups)

    def attend(self, layer: _Layer) -> Tensor:
        layer.pages.flatten(0, 1).index_copy_(0, self.slots, layer.new)
        outs = [group.attend(layer) for group in self.groups]
        return (outs[0] if len(outs) == 1 else torch.cat(outs))[None]


def _table(rows: Sequence[CachedRow], device: torch.device) -> Tensor:
    """Return [rows, pages], where a shorter row repeats its first page."""
    width = max(len(row.pages) for row in rows)
    return torch.tensor([(r.pages + r.pages[:1] * width)[:width] for r in rows], device=device)


def _grouped(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """Chunks that come longest row first make the fewest groups."""
    groups: list[list[Chunk]] = []
    for chunk in chunks:
        first, own = groups[-1][0] if groups else None, len(chunk.row.pages)
        if (
            first
            and first.tokens == chunk.tokens
            and bool(first.row.read) == bool(chunk.row.read)
            and (0 <= len(first.row.pages) - own <= max(own, _PADDING))
        ):
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    return groups


def use_paged_attention(decoder: Any) -> None:
    """Let a decoder take `paged=(pool, layout)`. Without that, it attends as before."""
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    decoder.set_attn_implementation(_NAME)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    paged: tuple[Tensor, Layout] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if paged is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    pool, layout = paged
    pages = pool[int(module.layer_idx)]  # type: ignore[arg-type]
    new = torch.cat([key, value]).permute(2, 0, 1, 3)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return layout.attend(_Layer(query[0], new, pages, scale, options.get("sliding_window"))), None
