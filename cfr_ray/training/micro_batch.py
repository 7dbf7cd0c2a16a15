"""Choosing how many rows share a pass, from an estimate of the memory."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from cfr_ray.training.schedule import Schedule
from cfr_ray.training.sharding import is_sharded

if TYPE_CHECKING:
    from cfr_ray.models.memory import PassMemory

_LONG_ROW = 0.9
"""The quantile of the rows' sizes that the micro-batch is chosen for."""


def fitted(
    schedule: Schedule, memory: PassMemory, index: np.ndarray, device: torch.device
) -> Schedule:
    """Return the schedule with passes that fit. Every worker calls this, and all get the same.

    More and smaller passes cost less than computing each layer twice. So the micro-batch is what
    fits without checkpointing, which is left to the few passes of still longer rows.
    """
    settings, lengths, targets = schedule.settings, index["length"], index["targets"]
    if settings.workers > 1:
        room = torch.tensor(int(memory.room), device=device)
        dist.all_reduce(room, dist.ReduceOp.MIN)
        memory = replace(memory, room=int(room))
    changes: dict[str, Any] = {}
    if not settings.micro_batch_size:
        long_row = np.quantile(lengths, _LONG_ROW), np.quantile(targets, _LONG_ROW)
        rows = memory.times(*long_row, checkpointing=bool(settings.gradient_checkpointing))
        if not rows and settings.gradient_checkpointing is None:
            rows = memory.times(*long_row, checkpointing=True)
        if rows < schedule.rows_per_pass:
            changes["micro_batch_size"] = max(1, rows)
    if settings.gradient_checkpointing is None and is_sharded(settings):
        # Workers that share their weights hang unless all of them recompute the same layers.
        rows = changes.get("micro_batch_size", schedule.rows_per_pass)
        largest = np.sort(lengths)[-rows:].sum(), np.sort(targets)[-rows:].sum()
        changes["gradient_checkpointing"] = not memory.times(*largest)
    return replace(schedule, settings=settings.model_copy(update=changes))
