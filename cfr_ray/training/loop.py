"""The training loop. Every worker of a process group runs it."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torch.distributed as dist

from cfr_ray.config.settings import TrainSettings
from cfr_ray.data.encoded import Encoded, RowReader
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files
from cfr_ray.models.hardware import training_dtype
from cfr_ray.training.checkpoints import load_checkpoint, save_checkpoint
from cfr_ray.training.optimizers import Stepper, new_stepper
from cfr_ray.training.result import TrainingResult
from cfr_ray.training.schedule import Schedule
from cfr_ray.training.trainable import TrainableModel, tensors_of
from cfr_ray.training.validation import Validation

_READERS = 8
Step = tuple[np.ndarray, list[tuple[list[Future[Encoded | Sample]], bool]]]
"""A batch, and for each of this worker's passes its rows and whether they count."""


@dataclass(frozen=True)
class TrainingLoop:
    rows: RowReader
    settings: TrainSettings
    folder: Location
    """For its checkpoint and its result."""
    device: torch.device
    report: Callable[[int], None]
    """Called on the first worker after each step, with the number of steps taken."""
    held_out: RowReader | None = None

    def run(self, build: Callable[[torch.dtype], TrainableModel]) -> None:
        """Go on from the folder's checkpoint, if it has one, and leave the result there."""
        settings, schedule = self.settings, Schedule(len(self.rows), self.settings)
        dtype = training_dtype(settings.dtype, self.device)
        torch.manual_seed(settings.seed)
        model = build(dtype)
        with closing(new_stepper(model, settings, schedule.passes, dtype)) as stepper:
            # Read before a checkpoint replaces them with the rates of its last step.
            peaks = [group["lr"] for group in stepper.optimizer.param_groups]
            losses = load_checkpoint(self.folder, stepper)
            validation = None
            if self.held_out:
                validation = Validation(self.held_out, schedule, self.folder, self.device)
                validation.resume(len(losses))
            began, resumed_at = time.monotonic(), len(losses)
            self._take_steps(model, schedule, stepper, peaks, losses, validation)
            seconds = (time.monotonic() - began) * len(losses) / (len(losses) - resumed_at)
            with stepper.whole_weights():
                if dist.get_rank() == 0:
                    weights = _final_weights(model, losses, validation)
                    curve = validation.losses if validation else {}
                    TrainingResult(weights, losses, seconds, curve).save(self.folder)

    def _take_steps(
        self,
        model: TrainableModel,
        schedule: Schedule,
        stepper: Stepper,
        peaks: list[float],
        losses: list[float],
        validation: Validation | None,
    ) -> None:
        """Append the loss of each further step, stopping at one that is not finite."""
        settings, targets, rank = self.settings, self.rows.index["targets"], dist.get_rank()
        saved = time.monotonic()
        for step, (batch, parts) in enumerate(self._read_ahead(schedule, len(losses)), len(losses)):
            torch.manual_seed(hash((settings.seed, step, rank)))  # The same dropout on resuming.
            for group, peak in zip(stepper.optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * schedule.rate(step)
            scale, loss = 1 / int(targets[batch].sum()), 0.0
            for rows, counts in parts:
                tensors = tensors_of([row.result() for row in rows], model)
                loss += stepper.accumulate(tensors, scale if counts else 0.0)
            due = time.monotonic() - saved >= 60 * settings.checkpoint_minutes
            agreed = torch.tensor([loss, due], device=self.device)
            dist.all_reduce(agreed)
            losses.append(float(agreed[0]))
            if not math.isfinite(losses[-1]):
                break
            if validation and not validation.after_step(len(losses), model, stepper):
                break
            if agreed[1] and len(losses) < schedule.steps:
                save_checkpoint(self.folder, stepper, losses)
                saved = time.monotonic()
            if rank == 0:
                self.report(len(losses))

    def _read_ahead(self, schedule: Schedule, first: int) -> Iterator[Step]:
        """The next step's rows are fetched during this one, since the cache may be a bucket."""
        lengths, rank, ahead = self.rows.index["length"], dist.get_rank(), []
        with ThreadPoolExecutor(_READERS) as pool:
            for batch in islice(schedule.batches(), first, None):
                parts = []
                for part in schedule.share(batch, lengths, rank):
                    # A worker with no row must still take part, so it runs one with no weight.
                    rows = part if len(part) else batch[:1]
                    parts.append(([pool.submit(self.rows.read, r) for r in rows], len(part) > 0))
                ahead.append((batch, parts))
                if len(ahead) > 1:
                    yield ahead.pop(0)
            yield from ahead


def _final_weights(
    model: TrainableModel, losses: list[float], validation: Validation | None
) -> dict[str, Files]:
    """Empty if training diverged."""
    weights = (p for group in model.parameter_groups() for p in group["params"])
    if not (math.isfinite(losses[-1]) and all(p.isfinite().all() for p in weights)):
        return {}
    return (validation and validation.earlier_best(len(losses))) or model.export()
