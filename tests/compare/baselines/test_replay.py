import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cfr_ray.config.settings import TrainSettings
from cfr_ray.training.schedule import Schedule


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 12), st.none() | st.integers(1, 4))
def test_every_step_has_its_own_rows_and_as_many_replayed_ones(rows, size, replayed, micro):
    settings = TrainSettings(epochs=2, min_steps=0, batch_size=size, micro_batch_size=micro)
    schedule = Schedule(rows, settings, replayed)
    for batch, own in zip(schedule.batches(), Schedule(rows, settings).batches(), strict=True):
        old = set(batch[len(own) :].tolist())
        assert batch[: len(own)].tolist() == own.tolist()
        assert len(old) == min(len(own), replayed) and old <= set(range(rows, rows + replayed))
        parts = schedule.share(batch, np.zeros(rows + replayed), 0)
        assert max(map(len, parts)) <= min(micro or len(batch), schedule.rows_per_pass)
