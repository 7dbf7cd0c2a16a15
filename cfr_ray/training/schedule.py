"""Which rows each worker sees at each step, and at what rate. No tensor code."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from cfr_ray.config.settings import TrainSettings


@dataclass(frozen=True)
class Schedule:
    rows: int
    settings: TrainSettings
    anchors: int = 0
    """How many further rows follow these. Each step adds as many of them as it has of its own."""

    @property
    def steps(self) -> int:
        steps = self.settings.epochs * math.ceil(self.rows / self.settings.batch_size)
        steps = max(steps, self.settings.min_steps)
        return min(steps, self.settings.max_steps or steps)

    @property
    def passes(self) -> int:
        """Forward passes per step, the same on every worker."""
        share = math.ceil(self._with_anchors(self.settings.batch_size) / self.settings.workers)
        return math.ceil(share / (self.settings.micro_batch_size or share))

    @property
    def rows_per_pass(self) -> int:
        """At most."""
        rows = self._with_anchors(min(self.rows, self.settings.batch_size))
        return math.ceil(rows / (self.settings.workers * self.passes))

    def batches(self) -> Iterator[np.ndarray]:
        """The rows of each step. They do not depend on the number of workers, and none is lost."""
        size, random = self.settings.batch_size, np.random.default_rng(self.settings.seed)
        per_epoch = math.ceil(self.rows / size)
        for step in range(self.steps):
            if step % per_epoch == 0:
                order = random.permutation(self.rows)
            own = order[step % per_epoch * size :][:size]
            # Drawn apart, so that a step's own rows are the same with anchors and without.
            old = np.random.default_rng((self.settings.seed, step)).permutation(self.anchors)
            yield np.concatenate([own, self.rows + old[: len(own)]])

    def share(self, batch: np.ndarray, lengths: np.ndarray, rank: int) -> list[np.ndarray]:
        """One worker's passes over a batch, with like lengths together. Some may be empty."""
        by_length = batch[np.argsort(lengths[batch], kind="stable")]
        workers = self.settings.workers
        return np.array_split(by_length, workers * self.passes)[rank::workers]

    def rate(self, step: int) -> float:
        """The factor on the peak rate."""
        warmup = math.ceil(self.steps * self.settings.warmup)
        if step < warmup:
            return (step + 1) / warmup
        if self.settings.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    def _with_anchors(self, rows: int) -> int:
        return rows + min(rows, self.anchors)
