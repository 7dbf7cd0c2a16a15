"""A training's newest checkpoint, in a folder that every worker can reach."""

import json
import tempfile
from pathlib import Path

import torch.distributed as dist
from pyarrow import fs

from cfr_ray.data.location import Location
from cfr_ray.training.optimizers import Stepper

_LOSSES = "losses.json"
"""One loss for each step taken. It is written last, so it names a checkpoint that is whole."""


def save_checkpoint(folder: Location, stepper: Stepper, losses: list[float]) -> None:
    """Every worker calls this, and adds its own part of the state."""
    target = folder / f"step-{len(losses)}"
    with tempfile.TemporaryDirectory() as local:
        stepper.save(Path(local))
        for file in filter(Path.is_file, Path(local).rglob("*")):
            with (
                file.open("rb") as source,
                (target / str(file.relative_to(local))).create() as copy,
            ):
                copy.upload(source)
    dist.barrier()
    if dist.get_rank() == 0:
        (folder / _LOSSES).write_whole(json.dumps(losses).encode())
        for other in set(folder.entries()[1]) - {target}:
            other.delete_folder()


def load_checkpoint(folder: Location, stepper: Stepper) -> list[float]:
    """Return the losses of the steps already taken, which are none without a checkpoint."""
    if not (folder / _LOSSES).is_file():
        return []
    losses: list[float] = json.loads((folder / _LOSSES).read())
    system, path = (folder / f"step-{len(losses)}").resolved
    with tempfile.TemporaryDirectory() as local:
        for info in system.get_file_info(fs.FileSelector(path, recursive=True)):
            if info.is_file:
                copy = Path(local, info.path.removeprefix(f"{path}/"))
                copy.parent.mkdir(parents=True, exist_ok=True)
                fs.copy_files(info.path, str(copy), source_filesystem=system)
        stepper.load(Path(local))
    return losses
