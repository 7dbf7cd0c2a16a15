"""A Triton kernel for the attention of one new token in each row, over pages that stay in place.

A few long rows would leave most of a GPU idle. So each row's keys are split among several
programs, and a second kernel merges their parts, as in Flash-Decoding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 512
"""About so many fill a large GPU."""
_MOST_SPLITS = 32
_SMALLEST_TILE = 16
"""`tl.dot` takes no shorter side."""
_TILE_BYTES = 16384
"""Of the keys that a program reads at once. A few such tiles fit any GPU's shared memory."""
_NO_WINDOW = 2**30


def attend(
    query: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, scale: float, window: int | None
) -> Tensor:
    """Return each row's attention over its first `lengths` tokens, or the last `window` of those.

    `query` and the result are [rows, query heads, size], `pages` is [pages, page, 2, heads, size],
    and `table` has each row's pages in order. What is launched depends on the shapes alone.
    """
    (rows, query_heads, size), (page, _, heads) = query.shape, pages.shape[1:4]
    group = query_heads // heads
    splits = min(_MOST_SPLITS, triton.cdiv(_PROGRAMS, rows * heads))
    padded_size = max(_SMALLEST_TILE, triton.next_power_of_2(size))
    tile = _TILE_BYTES // (padded_size * pages.element_size())
    sums = query.new_empty(rows, query_heads, splits, size, dtype=torch.float32)
    peaks, totals = (sums.new_empty(rows, query_heads, splits) for _ in range(2))
    out = query.new_empty(query.shape)
    _attend_to_split[rows, heads, splits](
        *(query.contiguous(), pages, table, lengths, sums, peaks, totals),
        *(scale, window or _NO_WINDOW, table.stride(0)),
        PAGE=page,
        HEADS=heads,
        GROUP=group,
        PADDED_GROUP=max(_SMALLEST_TILE, triton.next_power_of_2(group)),
        SIZE=size,
        PADDED_SIZE=padded_size,
        TILE=max(_SMALLEST_TILE, min(64, tile)),
        num_stages=2,
    )
    _merge_splits[(rows * query_heads,)](
        sums, peaks, totals, out, splits, SIZE=size, PADDED_SIZE=padded_size, MOST=_MOST_SPLITS
    )
    return out


@triton.jit(do_not_specialize=["window", "table_stride"])
def _attend_to_split(
    queries: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    table_stride: tl.tensor,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Attend to one split of one row's keys, for all query heads that share one key head.

    For each query head it stores the highest score, the total of exp(score - highest), and the
    sum of the values under those weights. An empty split stores -inf, 0 and 0.
    """
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    length = tl.load(lengths + row).to(tl.int32)
    oldest = tl.maximum(length - window, 0)
    span = tl.cdiv(length - oldest, splits * TILE) * TILE
    first = oldest + split * span
    end = tl.minimum(first + span, length)

    members, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_SIZE)
    is_member, is_dim = members < GROUP, dims < SIZE
    is_query = is_member[:, None] & is_dim[None, :]
    query_heads = (row * HEADS + head) * GROUP + members
    query = tl.load(queries + query_heads[:, None] * SIZE + dims[None, :], is_query, other=0.0)

    peak = tl.full([PADDED_GROUP], float("-inf"), tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    weighted = tl.zeros([PADDED_GROUP, PADDED_SIZE], tl.float32)
    for start in range(first, end, TILE):
        places = start + tl.arange(0, TILE)
        is_seen = places < end
        page = tl.load(table + row * table_stride + places // PAGE, is_seen, other=0)
        slots = page.to(tl.int64) * PAGE + places % PAGE
        addresses = pages + (slots * 2 * HEADS + head)[:, None] * SIZE + dims[None, :]
        is_held = is_seen[:, None] & is_dim[None, :]
        keys = tl.load(addresses, is_held, other=0.0)
        values = tl.load(addresses + HEADS * SIZE, is_held, other=0.0)

        # Without "ieee", float32 would be rounded to TensorFloat-32.
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        added = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        weighted = weighted * decay[:, None] + added
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

    parts = query_heads * splits + split
    tl.store(peaks + parts, peak, is_member)
    tl.store(totals + parts, total, is_member)
    tl.store(sums + parts[:, None] * SIZE + dims[None, :], weighted, is_query)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    sums: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """Merge the splits of one query head of one row."""
    query_head, numbers, dims = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, PADDED_SIZE)
    is_split, is_dim = numbers < splits, dims < SIZE
    parts = query_head * splits + numbers
    peak = tl.load(peaks + parts, is_split, other=float("-inf"))
    weights = tl.exp(peak - tl.max(peak, 0))
    total = tl.sum(weights * tl.load(totals + parts, is_split, other=0.0), 0)
    is_held = is_split[:, None] & is_dim[None, :]
    weighted = tl.load(sums + parts[:, None] * SIZE + dims[None, :], is_held, other=0.0)
    merged = tl.sum(weighted * weights[:, None], 0) / total
    tl.store(out + query_head * SIZE + dims, merged.to(out.dtype.element_ty), is_dim)
