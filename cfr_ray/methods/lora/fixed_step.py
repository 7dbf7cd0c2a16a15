"""The pass in which every row decodes, with tensors of fixed shapes and addresses.

On a GPU it is captured as a CUDA graph for each of a few batch sizes, and replayed.
On a CPU the same pass runs uncaptured.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cfr_ray.data.weights import Mix
from cfr_ray.inference.cuda_graph import Graphs
from cfr_ray.inference.kv_cache import KvCache
from cfr_ray.inference.paged_attention import Decoding, Layout
from cfr_ray.inference.pages import PAGE, CachedRow, Chunk, pages_for
from cfr_ray.inference.to_device import to_device
from cfr_ray.methods.lora.expert_slots import ExpertSlots
from cfr_ray.methods.lora.experts import Experts
from cfr_ray.models.fused_norms import fused_norms
from cfr_ray.models.language_model import Inputs, LanguageModel

logger = logging.getLogger(__name__)

_SIZE_STEP = 32
"""Batch sizes are the powers of two up to this, and then its multiples."""
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 0.1
"""Of a row's hidden state, as a share of its norm."""


class DecodingRow(NamedTuple):
    token: int
    position: int
    cached: CachedRow
    mix: Mix


def token_inputs(model: LanguageModel, tokens: Tensor, positions: Tensor) -> Inputs:
    """Embed one text token of each row, end to end. Text has the same position on every axis."""
    embeds, axes = model.decoder.get_input_embeddings()(tokens[None]), model.family.position_axes
    return Inputs(embeds, positions[None, :, None].expand(-1, -1, axes) if axes > 1 else None)


@dataclass
class _Buffers:
    """All that varies from pass to pass, for one batch size."""

    numbers: Tensor
    """[4, rows]: each row's token, position, slot in the cache and length."""
    table: Tensor
    """[rows, pages]."""
    shares: Tensor
    """[rows, expert slots]."""

    def fill(self, rows: Sequence[DecodingRow], spare_page: int) -> None:
        """The rows after these are padding, which writes and reads only the spare page."""
        numbers = [
            (token, position, cached.slot(cached.read), cached.read + 1)
            for token, position, cached, _ in rows
        ]
        numbers += [(0, 0, spare_page * PAGE, 1)] * (len(self.table) - len(rows))
        self.numbers.copy_(to_device(numbers, np.int64, self.numbers.device).T)
        width = max((len(row.cached.pages) for row in rows), default=1)
        table = np.full((len(self.table), width), spare_page)
        for pages, row in zip(table, rows, strict=False):
            pages[: len(row.cached.pages)] = row.cached.pages
        self.table[:, :width].copy_(to_device(table, np.int64, self.table.device))


class FixedStep:
    def __init__(
        self, model: LanguageModel, experts: Experts, slots: ExpertSlots, cache: KvCache, limit: int
    ) -> None:
        """`limit` is the most tokens that a row may have."""
        self._model, self._experts, self._slots, self._cache = model, experts, slots, cache
        _hold_rotary_frequencies(model.decoder)
        self._most_pages = pages_for(limit)
        self._like = model.decoder.get_input_embeddings().weight
        self._graphs = Graphs(self._like.device) if self._like.is_cuda else None
        self._passes: dict[int, tuple[_Buffers, Callable[[], Tensor]]] = {}
        self._checked: set[tuple[int, bool]] = set()
        """The batch sizes that have agreed with the plain pass, with experts or without."""
        self._has_warned = False
        self.problem: str | None = None
        """Why it is no longer used, if it is not."""

    @property
    def is_trusted(self) -> bool:
        """Whether it has agreed with the plain pass, so that others may use its kernel too."""
        return bool(self._checked) and not self.problem

    def hidden(self, rows: Sequence[DecodingRow], plain: Callable[[], Tensor]) -> Tensor:
        """Read each row's token, and return the hidden states, which last until the next call.

        `plain` is the same pass without fixed shapes. It checks this one, and stands in for it.
        """
        if self.problem:
            return plain()
        size = _batch_size(len(rows))
        if (shares := self._slots.shares([row.mix for row in rows], size)) is None:
            self._warn_of_slots()
            return plain()
        self._cache.grow([Chunk(row.cached, 1) for row in rows])
        if (case := (size, any(row.mix for row in rows))) in self._checked:
            return self._replay(rows, shares)
        try:
            found = self._replay(rows, shares)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            self._give_up(f"failed ({type(error).__name__}: {cause:.200})", error)
        expected = plain()  # It comes last, so the cache keeps its keys and values.
        if not self.problem and _differ(found, expected):
            self._give_up("gave other results than the plain step")
        self._checked.add(case)
        return expected

    def _replay(self, rows: Sequence[DecodingRow], shares: np.ndarray) -> Tensor:
        if (size := len(shares)) not in self._passes:
            self._passes[size] = self._capture(size)
        buffers, replay = self._passes[size]
        buffers.fill(rows, self._cache.spare_page)
        buffers.shares.copy_(to_device(shares, np.float32, self._like.device))
        return replay()[: len(rows)]

    def _capture(self, size: int) -> tuple[_Buffers, Callable[[], Tensor]]:
        """It is captured on padding alone, so the check shows any value that was recorded."""
        buffers = _Buffers(
            self._like.new_zeros(4, size, dtype=torch.long),
            self._like.new_zeros(size, self._most_pages, dtype=torch.long),
            self._like.new_zeros(size, self._slots.count),
        )
        buffers.fill([], self._cache.spare_page)
        run = partial(self._run, buffers)
        return buffers, self._graphs.capture(run) if self._graphs else run

    def _run(self, buffers: _Buffers) -> Tensor:
        tokens, positions, slots, lengths = buffers.numbers.unbind()
        layout = Layout(positions, slots, [Decoding(buffers.table, lengths)])
        experts = self._experts.applied_side_by_side(self._slots.updates, buffers.shares)
        with experts, fused_norms(self._model.decoder):
            return self._cache.run(token_inputs(self._model, tokens, positions), layout)

    def _give_up(self, what: str, error: Exception | None = None) -> None:
        self.problem = f"Decoding uses the slower plain step, because the CUDA graph {what}."
        logger.warning(self.problem, exc_info=error)
        self._passes.clear()

    def _warn_of_slots(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A batch takes the slower plain step while its experts' ranks sum to over %d, or "
                "one has a NaN. Raise generate.max_experts to make room for higher ranks.",
                self._slots.count,
            )


def _hold_rotary_frequencies(decoder: nn.Module) -> None:
    """Switch off dynamic RoPE, which reads the positions on the host and so cannot be captured.

    It changes the frequencies only past the model's own length, and no row is longer than that.
    """
    for module in decoder.modules():
        if getattr(module, "rope_type", None) == "dynamic":
            module.rope_type = "default"  # type: ignore[assignment]


def _batch_size(rows: int) -> int:
    return min(1 << (rows - 1).bit_length(), -(-rows // _SIZE_STEP) * _SIZE_STEP)


def _differ(found: Tensor, expected: Tensor) -> bool:
    """Whether any row is further off than rounding explains. One that overflows tells nothing."""
    tolerance = _TOLERANCE if expected.dtype == torch.float32 else _HALF_PRECISION_TOLERANCE
    norms = expected.float().norm(dim=1)
    is_close = (found.float() - expected).norm(dim=1) <= tolerance * norms
    return bool((~is_close & norms.isfinite()).any())
