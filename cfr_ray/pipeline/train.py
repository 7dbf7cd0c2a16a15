"""Stage 3: experts, each trained by Ray Train from its encoded rows."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from cfr_ray.data.location import Location
from cfr_ray.errors import TrainingError
from cfr_ray.method import Files, Lesson
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.encoded_rows import EncodedRows, JoinedRows
from cfr_ray.process import collect_garbage_rarely, is_verbose
from cfr_ray.settings import Settings
from cfr_ray.workers import Workers


@dataclass(frozen=True)
class Trained:
    weights: dict[str, Files]
    """As `Trainee.export` gives them. Empty if training diverged."""
    losses: list[float] = field(default_factory=list)
    seconds: float = 0.0
    """What the steps took, without start-up."""


@dataclass(frozen=True)
class Training:
    settings: Settings
    lesson: Lesson
    rows: EncodedRows | JoinedRows
    folder: Location
    """For its progress, its checkpoint and, at last, its expert."""

    def tell(self, steps: int) -> None:
        """Progress goes through a file, since `ray.train.report` would make every step wait."""
        (self.folder / "steps").write(str(steps).encode())

    def steps_told(self) -> int:
        with suppress(OSError, ValueError):
            return int((self.folder / "steps").read())
        return 0

    def finish(self, trained: Trained) -> None:
        cache.keep(self.folder / "trained", trained)


def finished(folder: Location) -> Trained | None:
    return cache.load(folder / "trained") if (folder / "trained").is_file() else None


def train_experts(
    trainings: Sequence[Training], advance: Callable[[int], None]
) -> list[Future[Trained]]:
    """Run these side by side, each from what its folder holds of an earlier attempt.

    All have ended on return. One that failed raises when its result is asked for.
    """
    together = sum(training.settings.train.workers for training in trainings)
    futures = [_begin(t, Workers.for_training(t.settings, together)) for t in trainings]
    told = 0
    while wait(futures, timeout=1).not_done:
        if (steps := sum(training.steps_told() for training in trainings)) > told:
            advance(steps - told)
            told = steps
    return futures


def _begin(training: Training, workers: Workers) -> Future[Trained]:
    """On the main thread, Ray Train would take over Ctrl-C, and exit as if all was well."""
    future: Future[Trained] = Future()

    def run() -> None:
        try:
            future.set_result(_train(training, workers))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _train(training: Training, workers: Workers) -> Trained:
    if not (training.folder / "trained").is_file():
        _fit(training, workers)
    trained: Trained = cache.load(training.folder / "trained")
    if not trained.weights:
        training.folder.delete_folder()
        raise TrainingError(
            f"Training diverged at step {len(trained.losses)}: the loss or the weights are not "
            "finite. Its expert was not released. Lower train.learning_rate."
        )
    return trained


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL needs a node's workers to see each other's GPUs.


class _OwnProcessGroup(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


def _loop(config: dict[str, Any]) -> None:
    collect_garbage_rarely()
    from cfr_ray.pipeline import train_loop  # The controller has no need of torch.

    train_loop.run(**config)


def _fit(training: Training, workers: Workers) -> None:
    verbose = is_verbose()
    logging.getLogger("ray.train").setLevel(logging.INFO if verbose else logging.CRITICAL)
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    system, path = training.folder.resolved
    trainer = DataParallelTrainer(
        _loop,
        train_loop_config={"training": training, "workers": workers},
        backend_config=_OwnProcessGroup(),
        scaling_config=ScalingConfig(
            num_workers=workers.count,
            use_gpu=bool(workers.gpus),
            resources_per_worker={"CPU": workers.cpus}
            | ({"GPU": workers.gpus} if workers.gpus else {}),
        ),
        run_config=RunConfig(
            name="train",
            storage_path=path,
            storage_filesystem=system,
            checkpoint_config=CheckpointConfig(num_to_keep=1),
            # Start-up times out each minute, so this waits half an hour for nodes to come up.
            failure_config=FailureConfig(max_failures=3, controller_failure_limit=30),
        ),
    )
    try:
        trainer.fit()
    except TrainingFailedError as error:
        advice = ""
        if "out of memory" in str(error).lower():
            advice = " Lower train.micro_batch_size, or set train.gradient_checkpointing=true."
        raise TrainingError(f"Training failed.{advice}\n{error}") from error
