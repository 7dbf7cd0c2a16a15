"""What each Ray Train worker runs."""

import json
import math
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from cfr_ray.data.sample import Sample
from cfr_ray.hardware import training_dtype
from cfr_ray.method import Encoded, Trainee, load_method, tensors_of
from cfr_ray.pipeline.optimizers import DeepSpeedStepper, PlainStepper, Stepper
from cfr_ray.pipeline.schedule import Schedule
from cfr_ray.pipeline.train import Trained, Training
from cfr_ray.workers import Workers

_TELL_SECONDS = 2
_READERS = 8
Step = tuple[np.ndarray, list[tuple[list[Future[Encoded | Sample]], bool]]]
"""A batch, and for each of this worker's passes its rows and whether they count."""


def run(training: Training, workers: Workers) -> None:
    settings = training.settings.train
    device = _join_workers(workers)
    dtype = training_dtype(settings.dtype, device)
    torch.manual_seed(settings.seed)
    trainee = load_method(training.settings).trainee(training.lesson, device, dtype)
    schedule = Schedule(len(training.rows), settings)
    deepspeed = bool(find_spec("deepspeed")) if settings.deepspeed is None else settings.deepspeed
    kind = DeepSpeedStepper if deepspeed else PlainStepper
    stepper = kind(trainee, settings, schedule.passes, dtype)
    losses = _resume(stepper)
    began, steps_left = time.monotonic(), schedule.steps - len(losses)
    _fit(training, trainee, schedule, stepper, device, losses)
    seconds = (time.monotonic() - began) * schedule.steps / steps_left
    with stepper.whole_weights():
        if dist.get_rank() == 0:
            weights = (p for group in trainee.parameter_groups() for p in group["params"])
            finite = math.isfinite(losses[-1]) and all(p.isfinite().all() for p in weights)
            training.finish(Trained(trainee.export() if finite else {}, losses, seconds))


def _fit(
    training: Training,
    trainee: Trainee,
    schedule: Schedule,
    stepper: Stepper,
    device: torch.device,
    losses: list[float],
) -> None:
    """Append the loss of each further step, stopping at one that is not finite."""
    settings, index, rank = training.settings.train, training.rows.index, dist.get_rank()
    peaks = [group["lr"] for group in stepper.optimizer.param_groups]
    saved = told = time.monotonic()
    for step, (batch, parts) in enumerate(
        _read_ahead(training, schedule, len(losses)), len(losses)
    ):
        torch.manual_seed(hash((settings.seed, step, rank)))  # A resumed run drops the same units.
        for group, peak in zip(stepper.optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * schedule.rate(step)
        scale, loss = 1 / int(index["targets"][batch].sum()), 0.0
        for rows, counts in parts:
            tensors = tensors_of([row.result() for row in rows], trainee)
            loss += stepper.accumulate(tensors, scale if counts else 0.0)
        due = time.monotonic() - saved >= 60 * settings.checkpoint_minutes
        agreed = torch.tensor([loss, due], device=device)
        dist.all_reduce(agreed)
        losses.append(float(agreed[0]))
        if not math.isfinite(losses[-1]):
            break
        if agreed[1] and len(losses) < schedule.steps:
            _checkpoint(stepper, losses)
            saved = time.monotonic()
        if rank == 0 and time.monotonic() - told > _TELL_SECONDS:
            training.tell(len(losses))
            told = time.monotonic()


def _read_ahead(training: Training, schedule: Schedule, first: int) -> Iterator[Step]:
    """The next step's rows are fetched during this one, since the cache may be far away."""
    lengths, rank, ahead = training.rows.index["length"], dist.get_rank(), []
    with ThreadPoolExecutor(_READERS) as pool:
        for batch in islice(schedule.batches(), first, None):
            parts = []
            for part in schedule.share(batch, lengths, rank):
                # A worker with no row must still take part, so it runs one that counts for nothing.
                rows = part if len(part) else batch[:1]
                parts.append(([pool.submit(training.rows.read, r) for r in rows], len(part) > 0))
            ahead.append((batch, parts))
            if len(ahead) > 1:
                yield ahead.pop(0)
        yield from ahead


def _join_workers(workers: Workers) -> torch.device:
    """Form the process group. Ray's own set-up would listen on every interface."""
    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    torch.set_num_threads(workers.threads())
    device = ray.train.torch.get_device() if workers.gpus else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_RANK=str(device.index or 0),
        DS_ACCELERATOR=device.type,
    )
    address, descriptor = ("", 0), None
    if rank == 0:
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        address, descriptor = listener.getsockname(), listener.detach()
    host, port = broadcast_from_rank_zero(address) if world > 1 else address
    store = dist.TCPStore(host, port, world, rank == 0, master_listen_fd=descriptor)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    return device


def _checkpoint(stepper: Stepper, losses: list[float]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        stepper.save(Path(folder))
        if dist.get_rank() == 0:
            Path(folder, "losses.json").write_text(json.dumps(losses))
        ray.train.report({"loss": losses[-1]}, ray.train.Checkpoint.from_directory(folder))


def _resume(stepper: Stepper) -> list[float]:
    if (checkpoint := ray.train.get_checkpoint()) is None:
        return []
    with checkpoint.as_directory() as folder:
        stepper.load(Path(folder))
        losses: list[float] = json.loads(Path(folder, "losses.json").read_text())
    return losses
