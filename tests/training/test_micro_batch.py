import numpy as np
import pytest
import torch

from cfr_ray.config.settings import TrainSettings
from cfr_ray.models.memory import PassMemory
from cfr_ray.stages.encoded_rows import ENTRY
from cfr_ray.training.micro_batch import fitted
from cfr_ray.training.schedule import Schedule


@pytest.mark.parametrize(
    ("room", "asked", "rows", "checkpointing"),
    [
        (9000, {}, 16, None),
        (450, {}, 4, None),  # The one long row does not shrink every pass.
        (80, {}, 8, None),  # No row fits whole, so the passes are sized for checkpointing.
        (80, {"gradient_checkpointing": False}, 1, False),
        (450, {"gradient_checkpointing": True}, 16, True),
        (450, {"micro_batch_size": 8}, 8, None),
        (450, {"zero_stage": 3, "deepspeed": True}, 4, True),
        (9000, {"zero_stage": 3, "deepspeed": True}, 16, False),
        (-5, {}, 1, None),
    ],
)
def test_the_micro_batch_is_what_fits_and_settings_hold(room, asked, rows, checkpointing):
    index = np.ones(100, ENTRY)
    index["length"] = [100] * 99 + [2000]
    schedule = Schedule(100, TrainSettings(batch_size=16, **asked))
    found = fitted(schedule, PassMemory(room, 1, 0.1, 0), index, torch.device("cpu"))
    assert (found.rows_per_pass, found.settings.gradient_checkpointing) == (rows, checkpointing)
