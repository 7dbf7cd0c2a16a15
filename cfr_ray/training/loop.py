"""The training loop. Every worker of a process group runs it."""

from __future__ import annotations

import gc
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch._dynamo.exc import TorchDynamoException

from cfr_ray.config.plugins import with_defaults
from cfr_ray.data.encoded import Encoded, RowReader
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files
from cfr_ray.errors import TrainingError
from cfr_ray.models.hardware import is_out_of_memory, training_dtype
from cfr_ray.training import fallbacks, micro_batch
from cfr_ray.training.checkpoints import load_checkpoint, save_checkpoint
from cfr_ray.training.optimizers import Stepper, new_stepper
from cfr_ray.training.result import TrainingResult
from cfr_ray.training.schedule import Schedule
from cfr_ray.training.trainable import TrainableModel, tensors_of
from cfr_ray.training.validation import Validation

if TYPE_CHECKING:
    from cfr_ray.config.settings import TrainSettings

_READERS = 8
Passes = list[tuple[list[Future[Encoded | Sample]], bool, np.ndarray]]
"""For each of this worker's passes: its rows, whether they count, and the batch's other rows."""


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
    anchors: int = 0
    """How many of the last rows are mixed into every step, and add no steps."""

    def run(self, build: Callable[[torch.dtype], TrainableModel]) -> None:
        """Go on from the folder's checkpoint, if it has one, and leave the result there."""
        while not self._attempt(build):
            gc.collect()  # Here no traceback holds the failed attempt's tensors.
            torch.cuda.empty_cache()

    def _attempt(self, build: Callable[[torch.dtype], TrainableModel]) -> bool:
        """False if memory ran out or compiling failed, and the next attempt has a fallback."""
        settings = self.settings.model_copy(update=fallbacks.taken(self.folder))
        if settings.workers > 1:
            dist.barrier()  # All have read the fallbacks before any can add one.
        schedule = Schedule(len(self.rows) - self.anchors, settings, self.anchors)
        dtype = training_dtype(settings.dtype, self.device)
        torch.manual_seed(settings.seed)
        model = with_defaults(build(dtype), TrainableModel)
        if memory := model.pass_memory():
            schedule = micro_batch.fitted(schedule, memory, self.rows.index, self.device)
        rows = schedule.steps * schedule.passes * schedule.rows_per_pass
        model.before_training(schedule.settings, int(rows * self.rows.index["length"].mean()))
        with closing(new_stepper(model, settings, schedule.passes, dtype)) as stepper:
            # Read before a checkpoint replaces them with the rates of its last step.
            peaks = [group["lr"] for group in stepper.optimizer.param_groups]
            losses = load_checkpoint(self.folder, stepper)
            validation = None
            if self.held_out:
                validation = Validation(self.held_out, schedule, self.folder, self.device)
                validation.resume(len(losses))
            began, resumed_at = time.monotonic(), len(losses)
            try:
                self._take_steps(model, schedule, stepper, peaks, losses, validation)
            except Exception as error:
                self._fall_back_or_raise(error, schedule)
                return False
            seconds = (time.monotonic() - began) * len(losses) / (len(losses) - resumed_at)
            with stepper.whole_weights():
                if dist.get_rank() == 0:
                    weights = _final_weights(model, losses, validation)
                    curve = validation.losses if validation else {}
                    TrainingResult(weights, losses, seconds, curve).save(self.folder)
        return True

    def _fall_back_or_raise(self, error: Exception, schedule: Schedule) -> None:
        if is_out_of_memory(error):
            cause = "ran out of memory"
            fallbacks.save_memory(self.settings, schedule, self.folder)
        elif isinstance(error, TorchDynamoException) and schedule.settings.compile is not False:
            cause = "could not compile the layers"
            logging.getLogger("cfr_ray").warning("A worker %s: %s", cause, error)
            fallbacks.stop_compiling(self.folder)
        else:
            raise error
        if self.settings.workers > 1:
            # The others wait for this one in some collective call, which only their end undoes.
            raise TrainingError(f"A worker {cause}, {fallbacks.STARTS_AGAIN}.")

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
        settings, rank = self.settings, dist.get_rank()
        saved = time.monotonic()
        for step, (batch, parts) in enumerate(self._read_ahead(schedule, len(losses)), len(losses)):
            for group, peak in zip(stepper.optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * schedule.rate(step)
            loss = self._step(model, stepper, step, batch, parts)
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

    def _step(
        self, model: TrainableModel, stepper: Stepper, step: int, batch: np.ndarray, parts: Passes
    ) -> float:
        """Return this worker's part of the loss.

        If gradients overflow in float16, the stepper skips the step and halves its loss scale.
        The step is then taken again, so that no rows are lost.
        """
        scale = 1 / int(self.rows.index["targets"][batch].sum())
        while True:
            # The same dropout on resuming.
            torch.manual_seed(hash((self.settings.seed, step, dist.get_rank())))
            before, loss = stepper.loss_scale, 0.0
            for rows, counts, others in parts:
                if model.compares_rows:
                    model.compare_with(tensors_of([*map(self.rows.read, others)], model))
                tensors = tensors_of([row.result() for row in rows], model)
                loss += stepper.accumulate(tensors, scale if counts else 0.0)
            if stepper.loss_scale >= before:
                model.after_step()
                return loss
            if stepper.loss_scale <= 1:
                return math.nan

    def _read_ahead(self, schedule: Schedule, first: int) -> Iterator[tuple[np.ndarray, Passes]]:
        """The next step's rows are fetched during this one, since the cache may be a bucket."""
        lengths, rank, ahead = self.rows.index["length"], dist.get_rank(), []
        with ThreadPoolExecutor(_READERS) as pool:
            for batch in islice(schedule.batches(), first, None):
                parts = []
                for part in schedule.share(batch, lengths, rank):
                    # A worker with no row must still take part, so it runs one with no weight.
                    rows = part if len(part) else batch[:1]
                    reads = [pool.submit(self.rows.read, row) for row in rows]
                    parts.append((reads, len(part) > 0, np.setdiff1d(batch, rows)))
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
