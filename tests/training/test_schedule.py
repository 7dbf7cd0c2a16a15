import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cfr_ray.config.settings import TrainSettings
from cfr_ray.training.schedule import Schedule


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 4), st.none() | st.integers(1, 4))
def test_each_epoch_sees_each_row_once_and_workers_take_equally_many_passes(
    rows, size, workers, micro
):
    settings = TrainSettings(
        epochs=2, min_steps=0, batch_size=size, workers=workers, micro_batch_size=micro
    )
    schedule, seen = Schedule(rows, settings), []
    for step, batch in enumerate(schedule.batches()):
        assert 0 < schedule.rate(step) <= 1
        for rank in range(workers):
            parts = schedule.share(batch, np.arange(rows) % 7, rank)
            assert len(parts) == schedule.passes
            assert max(map(len, parts)) <= (micro or size)
            seen += np.concatenate(parts).tolist()
    assert sorted(seen[:rows]) == sorted(seen[rows:]) == list(range(rows))
