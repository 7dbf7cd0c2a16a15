"""What a training gave up in order to go on: rows in a pass, kept activations, or compiling.

Its folder remembers each in the name of an empty file, since several workers may write at once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cfr_ray.data.location import Location
from cfr_ray.errors import TrainingError
from cfr_ray.training.schedule import Schedule

if TYPE_CHECKING:
    from cfr_ray.config.settings import TrainSettings

STARTS_AGAIN = "so all workers start again with other settings"
"""In the error that ends a group of workers. Ray passes on only its text."""
_MICRO_BATCH, _CHECKPOINTING, _UNCOMPILED = "micro-batch-", "checkpointing", "uncompiled"


def taken(folder: Location) -> dict[str, Any]:
    """Return the `train.*` settings that this training has fallen back to."""
    names = [file.name for file in folder.entries()[0]] if folder.is_folder() else []
    sizes = [int(n.removeprefix(_MICRO_BATCH)) for n in names if n.startswith(_MICRO_BATCH)]
    changes: dict[str, Any] = {"micro_batch_size": min(sizes)} if sizes else {}
    if _CHECKPOINTING in names:
        changes["gradient_checkpointing"] = True
    if _UNCOMPILED in names:
        changes["compile"] = False
    return changes


def notes(folder: Location) -> list[str]:
    """Return a sentence for the user on each fallback."""
    texts = {
        "micro_batch_size": "memory ran out, so training went on with {0} row(s) in a pass. "
        "To start there, set train.micro_batch_size={0}.",
        "gradient_checkpointing": "memory ran out, so training went on with activation "
        "checkpointing. To start there, set train.gradient_checkpointing=true.",
        "compile": "the layers could not be compiled, so training went on without. "
        "To start there, set train.compile=false.",
    }
    return [texts[key].format(value) for key, value in taken(folder).items()]


def save_memory(asked: TrainSettings, failed: Schedule, folder: Location) -> None:
    """Halve the micro-batch, or else checkpoint every pass. What the user `asked` for holds."""
    rows = failed.rows_per_pass
    if rows > 1 and not asked.micro_batch_size:
        (folder / f"{_MICRO_BATCH}{(rows + 1) // 2}").write(b"")
    elif asked.gradient_checkpointing is None and not failed.settings.gradient_checkpointing:
        (folder / _CHECKPOINTING).write(b"")
    else:
        advice = ["lower train.micro_batch_size"] if rows > 1 else []
        if not failed.settings.gradient_checkpointing:
            advice.append("set train.gradient_checkpointing=true")
        raise TrainingError(
            f"Training ran out of memory with {rows} row(s) in a pass. To need less, "
            f"{', or '.join([*advice, 'lower expert.rank'])}. A new agent can also set "
            "backbone.quantize, or a lower backbone.max_tokens or backbone.image_size."
        )


def stop_compiling(folder: Location) -> None:
    (folder / _UNCOMPILED).write(b"")
