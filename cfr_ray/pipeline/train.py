"""Stage 3: one expert, trained by Ray Train from the encoded rows."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from cfr_ray.cluster import Workers
from cfr_ray.data.location import Location
from cfr_ray.errors import TrainingError
from cfr_ray.method import Files, Lesson
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.encoded_rows import EncodedRows, JoinedRows
from cfr_ray.process import collect_garbage_rarely, is_verbose
from cfr_ray.settings import Settings


@dataclass(frozen=True)
class Trained:
    weights: dict[str, Files]
    """As `Trainee.export` gives them. Empty if training diverged."""
    losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    """What the steps took, without start-up."""


@dataclass(frozen=True)
class TrainingJob:
    settings: Settings
    lesson: Lesson
    rows: EncodedRows | JoinedRows
    workers: Workers
    folder: Location
    counter: Any

    def finish(self, trained: Trained) -> None:
        cache.keep(self.folder / "trained", trained)


def finished(folder: Location) -> Trained | None:
    return cache.load(folder / "trained") if (folder / "trained").is_file() else None


@ray.remote(num_cpus=0, max_restarts=3, max_task_retries=3)
class _StepCounter:
    """Carries progress to the driver. `ray.train.report` would make every step wait."""

    steps = 0

    def set(self, steps: int) -> None:
        self.steps = steps

    def get(self) -> int:
        return self.steps


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs a node's workers to see each other's GPUs.


class _OwnProcessGroup(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def _loop(config: dict[str, Any]) -> None:
    collect_garbage_rarely()
    from cfr_ray.pipeline import train_loop  # The controller has no need of torch.

    train_loop.run(config["job"])


def train_expert(
    settings: Settings,
    lesson: Lesson,
    rows: EncodedRows | JoinedRows,
    folder: Location,
    advance: Callable[[int], None],
) -> Trained:
    """Go on from what `folder` holds of an earlier attempt, up to a finished expert."""
    if not (folder / "trained").is_file():
        workers = Workers.plan(settings, settings.train.workers, "train.workers")
        with _counting(advance) as counter:
            _fit(TrainingJob(settings, lesson, rows, workers, folder, counter))
    trained: Trained = cache.load(folder / "trained")
    if not trained.weights:
        folder.delete_folder()
        raise TrainingError(
            f"Training diverged at step {len(trained.losses)}: the loss or the weights are not "
            "finite. Nothing was released. Lower train.learning_rate."
        )
    return trained


def _fit(job: TrainingJob) -> None:
    verbose = is_verbose()
    logging.getLogger("ray.train").setLevel(logging.INFO if verbose else logging.CRITICAL)
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    system, path = job.folder.resolved
    trainer = DataParallelTrainer(
        _loop,
        train_loop_config={"job": job},
        backend_config=_OwnProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=job.workers.count,
            use_gpu=bool(job.workers.gpus),
            resources_per_worker={"CPU": job.workers.cpus}
            | ({"GPU": job.workers.gpus} if job.workers.gpus else {}),
        ),
        run_config=RunConfig(
            name="train",
            storage_path=path,
            storage_filesystem=system,
            checkpoint_config=CheckpointConfig(num_to_keep=1),
            # Start-up times out each minute, so this waits half an hour for nodes to come up.
            failure_config=FailureConfig(max_failures=2, controller_failure_limit=30),
        ),
    )
    try:
        trainer.fit()
    except TrainingFailedError as error:
        advice = ""
        if "out of memory" in str(error).lower():
            advice = " Lower train.micro_batch_size, or set train.gradient_checkpointing=true."
        raise TrainingError(f"Training failed.{advice}\n{error}") from error


@contextmanager
def _counting(advance: Callable[[int], None]) -> Iterator[Any]:
    counter = _StepCounter.remote()  # type: ignore[attr-defined]
    over = threading.Event()

    def follow() -> None:
        told = 0
        while not over.wait(1):
            if (steps := ray.get(counter.get.remote())) > told:
                advance(steps - told)
                told = steps

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield counter
    finally:
        over.set()
        follower.join(5)
        ray.kill(counter)
