"""Ray Train: one `TorchTrainer` trains several experts in turn, so its workers start once.

Ray Train places the workers, and replaces lost ones. Checkpoints are in each plan's own folder,
because a later command must be able to resume one domain by itself.
"""

import gc
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray.train
import torch
import torch.distributed as dist
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.collective import barrier, broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer, get_device

from cfr_ray.config.verbosity import is_verbose
from cfr_ray.data.location import Location
from cfr_ray.errors import TrainingError
from cfr_ray.models.hub import ModelSource
from cfr_ray.runtime.cuda import require_cuda
from cfr_ray.runtime.executor import TrainingPlan
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.runtime.process import collect_garbage_rarely
from cfr_ray.runtime.ray_session import is_private
from cfr_ray.runtime.resources import RETRIES, Workers
from cfr_ray.runtime.temporary import temporary_folder
from cfr_ray.training.result import is_finished

_REPORT_SECONDS = 1


@dataclass(frozen=True)
class Run:
    """Some trainings that share their workers. Its files tell the driver how far it is."""

    plans: Sequence[TrainingPlan]
    workers: Workers
    folder: Location

    def fit(self) -> TrainingError | None:
        """Train the plans in order, and return the error that stopped them, if any."""
        logging.getLogger("ray.train").setLevel(logging.INFO if is_verbose() else logging.CRITICAL)
        os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        file_system, path = (self.folder / "ray").resolved
        gpus = {"GPU": self.workers.gpus} if self.workers.gpus else {}
        with temporary_folder() as rendezvous:
            trainer = TorchTrainer(
                _train_in_turn,
                train_loop_config={"run": self, "rendezvous": rendezvous},
                torch_config=_OnThisMachine() if is_private() else TorchConfig(),
                scaling_config=ScalingConfig(
                    num_workers=self.workers.count,
                    use_gpu=bool(gpus),
                    resources_per_worker={"CPU": self.workers.reserved_cpus(), **gpus},
                ),
                run_config=RunConfig(
                    name="train",
                    storage_path=path,
                    storage_filesystem=file_system,
                    # Start-up times out each minute, so this waits half an hour for new nodes.
                    failure_config=FailureConfig(RETRIES, controller_failure_limit=30),
                ),
            )
            try:
                trainer.fit()
            except ray.train.TrainingFailedError as error:
                advice = ""
                if "out of memory" in str(error).lower():
                    advice = " Lower train.micro_batch_size, or set train.gradient_checkpointing."
                return TrainingError(f"Training failed.{advice}\n{error}")
        return None

    def begin(self) -> None:
        (self.folder / "wanted").write(b"")

    def stop(self) -> None:
        """Ask the workers to end at their next step."""
        self.folder.delete_folder()

    @property
    def is_wanted(self) -> bool:
        return (self.folder / "wanted").is_file()

    @property
    def steps(self) -> int:
        """Those taken so far, over all of its plans."""
        file = self.folder / "steps"
        return int(file.read()) if file.is_file() else 0


class _Stopped(Exception):
    pass


class _OnThisMachine(TorchConfig):
    """Leaves the process group to the workers. torch's own store listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs a node's workers to see each other's GPUs.


def _train_in_turn(config: dict[str, Any]) -> None:
    """What each worker runs. After a restart, it skips the plans that are finished."""
    collect_garbage_rarely()
    run: Run = config["run"]
    if not run.is_wanted:
        return
    device, model, before = _join(run.workers, config["rendezvous"]), None, 0
    reported = 0.0

    def report(before: int, steps: int) -> None:
        nonlocal reported
        if time.monotonic() - reported >= _REPORT_SECONDS:
            if not run.is_wanted:
                raise _Stopped
            (run.folder / "steps").write_whole(str(before + steps).encode())
            reported = time.monotonic()

    try:
        for plan in run.plans:
            if not is_finished(plan.folder):
                if run.workers.count > 1:
                    _download_together(plan)
                model = LoadedModel.reusing(model, plan.settings, device)
                plan.run(model, partial(report, before))
                gc.collect()  # The trained model has reference cycles.
                model.free_gpu()
                dist.barrier()
            before += plan.steps
    except _Stopped:
        if run.workers.count > 1:
            raise  # The others wait for this worker, until Ray Train ends them for its failure.


def _download_together(plan: TrainingPlan) -> None:
    """Return once every worker has the backbone's weights.

    They wait in Ray's barrier, which has no time limit. NCCL's calls give up after 10 minutes.
    """
    ModelSource.of_backbone(plan.settings.backbone).download_weights()
    barrier()


def _join(workers: Workers, rendezvous: Path) -> torch.device:
    """Return this worker's device, once it is in the process group."""
    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    torch.set_num_threads(workers.threads())
    device = get_device() if workers.gpus else torch.device("cpu")
    if workers.gpus:
        require_cuda(device.index or 0)
    local_rank = str(device.index or 0)  # DeepSpeed reads these, and takes this one for its GPU.
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), LOCAL_RANK=local_rank)
    os.environ["DS_ACCELERATOR"] = device.type
    if not dist.is_initialized():
        fresh = os.urandom(8).hex()  # A restarted group must not find the last one's file.
        name = broadcast_from_rank_zero(fresh) if world > 1 else fresh
        backend, store = "nccl" if workers.gpus else "gloo", dist.FileStore(str(rendezvous / name))
        dist.init_process_group(backend, store=store, rank=rank, world_size=world)
    return device
