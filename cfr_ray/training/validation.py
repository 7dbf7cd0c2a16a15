"""The loss on held-out rows, which picks the weights to keep and says when to stop."""

import json
import math
import pickle
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist

from cfr_ray.data.encoded import RowReader
from cfr_ray.data.location import Location
from cfr_ray.data.weights import Files
from cfr_ray.training.optimizers import Stepper
from cfr_ray.training.result import best_step
from cfr_ray.training.schedule import Schedule
from cfr_ray.training.trainable import TrainableModel, tensors_of

_LOOKS, _FEWEST_STEPS_BETWEEN, _PATIENCE = 10, 10, 3
_IMPROVEMENT = 0.003
"""A fall in the loss per token that is smaller than this does not count."""
_LOSSES, _BEST = "validation.json", "best"


@dataclass
class Validation:
    rows: RowReader
    schedule: Schedule
    folder: Location
    device: torch.device
    losses: dict[int, float] = field(default_factory=dict)
    """By step."""

    def resume(self, steps: int) -> None:
        if steps and (self.folder / _LOSSES).is_file():
            self.losses = {
                s: loss for s, loss in json.loads((self.folder / _LOSSES).read()) if s <= steps
            }

    def after_step(self, step: int, model: TrainableModel, stepper: Stepper) -> bool:
        """Every worker calls this. Return whether to go on."""
        last = step == self.schedule.steps
        if not last and step % max(_FEWEST_STEPS_BETWEEN, self.schedule.steps // _LOOKS):
            return True
        self.losses[step] = self._loss(model, stepper)
        if self.best_step == step and not last:
            with stepper.whole_weights():
                if dist.get_rank() == 0:
                    (self.folder / _BEST).write_whole(pickle.dumps(model.export()))
        if dist.get_rank() == 0:
            (self.folder / _LOSSES).write_whole(json.dumps([*self.losses.items()]).encode())
        losses = list(self.losses.values())
        lately, before = losses[-_PATIENCE:], losses[:-_PATIENCE]
        return 0 < min(lately) < min(before, default=math.inf) - _IMPROVEMENT

    @property
    def best_step(self) -> int | None:
        return best_step(self.losses)

    def earlier_best(self, steps: int) -> dict[str, Files] | None:
        """The best weights, unless they are those after this many steps."""
        if self.best_step in (None, steps):
            return None
        weights: dict[str, Files] = pickle.loads((self.folder / _BEST).read())
        return weights

    def _loss(self, model: TrainableModel, stepper: Stepper) -> float:
        lengths, size, total = self.rows.index["length"], self.schedule.settings.batch_size, 0.0
        order = np.argsort(lengths, kind="stable")
        for batch in np.split(order, range(size, len(order), size)):
            for part in self.schedule.share(batch, lengths, dist.get_rank()):
                # Under ZeRO-3, a worker with no row must still take part.
                rows = [*map(self.rows.read, part if len(part) else batch[:1])]
                total += stepper.measure(tensors_of(rows, model)) * bool(len(part))
        summed = torch.tensor(total, device=self.device)
        dist.all_reduce(summed)
        return float(summed) / int(self.rows.index["targets"].sum())
