import threading
from functools import partial

import numpy as np
import pytest
import torch

from cfr_ray import DataError
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import question_sample
from cfr_ray.methods.lora import encoding
from cfr_ray.models.read_ahead import read_ahead
from tests import tiny

CUDA = torch.device("cuda")


def test_later_items_are_prepared_while_the_caller_works_and_come_in_order():
    done = [threading.Event() for _ in range(9)]

    def prepare(item):
        done[item].set()
        return -item

    results = read_ahead(prepare, range(9), 3, CUDA)
    assert [next(results), next(results)] == [0, -1]
    assert done[4].wait(60) and not done[5].is_set()
    assert list(results) == [-item for item in range(2, 9)]


def test_an_error_on_another_thread_reaches_the_caller():
    def prepare(item):
        if item == 2:
            raise DataError("broken image")

    with pytest.raises(DataError, match="broken image"):
        list(read_ahead(prepare, range(5), 2, CUDA))


def test_rows_encoded_with_threads_and_views_apart_are_the_same_to_the_bit(runner, monkeypatch):
    samples = [
        question_sample("what " * n, [Picture("a", tiny.png(seed=n % 19))]) for n in range(1, 25)
    ]
    expected = runner.encode(samples)
    threaded = partial(read_ahead, device=CUDA)
    monkeypatch.setattr(encoding, "read_ahead", lambda *given: threaded(*given[:3]))
    found = runner.encode(samples, views=False)
    runner.add_views(found)
    for row, plain in zip(found, expected, strict=True):
        torch.testing.assert_close(row.tensors, plain.tensors, rtol=0, atol=0)
        np.testing.assert_equal(row.features, plain.features)
