"""Experts side by side in tensors that never move, so that a CUDA graph serves any of them."""

from collections.abc import Sequence

import numpy as np
import torch

from cfr_ray.data.weights import Mix, Weights
from cfr_ray.methods.lora.experts import Experts, Updates
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.hardware import free_bytes

_SHARE_OF_FREE_MEMORY = 0.1
_ALIGNMENT = 8
"""Tensor cores are fastest on widths that are multiples of this."""


class ExpertSlots:
    """One LoRA whose rank is `count` slots. An expert of rank r is copied into any r of them."""

    def __init__(self, backbone: Backbone, experts: Experts, wanted: int) -> None:
        """It has the `wanted` slots, unless they would take too much of the free memory."""
        self._experts, self._device = experts, backbone.device
        layers = backbone.linear_layers()
        shapes: dict[str, tuple[int, int]] = {
            name: (layer.in_features, layer.out_features)  # type: ignore[misc]
            for name, layer in layers.items()
        }
        slot_bytes = sum(map(sum, shapes.values())) * backbone.dtype.itemsize
        fitting = int(_SHARE_OF_FREE_MEMORY * free_bytes(self._device) / slot_bytes)
        self.count = -(-max(1, min(wanted, fitting)) // _ALIGNMENT) * _ALIGNMENT
        like = torch.empty(0, device=self._device, dtype=backbone.dtype)
        self.updates: Updates = {
            name: (like.new_zeros(inputs, self.count), like.new_zeros(self.count, outputs))
            for name, (inputs, outputs) in shapes.items()
        }
        self._held: dict[Weights, np.ndarray] = {}
        """Each expert's slots, the least recently used expert first."""

    def shares(self, mixes: Sequence[Mix], rows: int) -> np.ndarray | None:
        """Return each row's share of each slot. Rows past the mixes have none.

        Experts that are missing are copied in. It returns None if they do not all fit.
        """
        used = dict.fromkeys(expert for mix in mixes for expert, _ in mix)
        adapters = [self._experts.load(expert) for expert in used]
        # A share of 0 would not keep one expert's NaN from the other experts' rows.
        if sum(a.rank for a in adapters) > self.count or not all(a.is_finite for a in adapters):
            return None
        for expert in used.keys() & self._held.keys():
            self._held[expert] = self._held.pop(expert)
        for expert in used:
            if expert not in self._held:
                self._copy_in(expert)
        shares = np.zeros((rows, self.count), np.float32)
        for row, mix in enumerate(mixes):
            for expert, share in mix:
                shares[row, self._held[expert]] += share
        return shares

    def _copy_in(self, expert: Weights) -> None:
        adapter = self._experts.load(expert)
        while sum(map(len, self._held.values())) + adapter.rank > self.count:
            del self._held[next(iter(self._held))]
        taken = [slot for slots in self._held.values() for slot in slots]
        slots = np.setdiff1d(np.arange(self.count), taken)[: adapter.rank]
        index = torch.tensor(slots, device=self._device)
        for name, (down, up) in self.updates.items():
            if update := adapter.updates.get(name):
                down.index_copy_(1, index, update[0])
                up.index_copy_(0, index, update[1])
            else:
                down.index_fill_(1, index, 0)
        self._held[expert] = slots
