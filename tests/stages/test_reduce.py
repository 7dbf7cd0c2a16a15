import numpy as np
import pytest

from cfr_ray import CfrError
from cfr_ray.data.location import Location
from cfr_ray.data.rows import ROW, Rows
from cfr_ray.routing.moments import load_moments
from cfr_ray.runtime import cache
from cfr_ray.stages import reduce
from cfr_ray.stages.encoded_rows import ENTRY, EncodedRows
from cfr_ray.stages.encoded_split import EncodedSplit


def test_a_deep_tree_counts_every_row_once(ray_executor, tmp_path, monkeypatch):
    monkeypatch.setattr(reduce, "SHARDS_PER_PARTIAL", 1)
    features = np.random.default_rng(0).normal(size=(90, 5)).astype(np.float32)
    shards, folder = np.array_split(np.arange(90), 19), Location.of(tmp_path)
    for number, rows in enumerate(shards):
        cache.save(folder / f"{number}.features", [{"text": row} for row in features[rows]])
    split = EncodedSplit(EncodedRows(folder, np.zeros(90, ENTRY)), shards)
    rows = Rows(np.zeros(90, ROW), [])
    reduced = reduce.reduce_moments(ray_executor, split, rows).result()
    moments = load_moments(reduced.moments)["text"]
    assert moments.count == 90
    np.testing.assert_allclose(moments.gram, features.T.astype(float) @ features, rtol=1e-12)

    cache.save(folder / "3.features", [{"text": features[0]}])
    with pytest.raises(CfrError, match="cover 86 rows, and the domain has 90"):
        reduce.reduce_moments(ray_executor, split, rows).result()


def test_the_sample_of_a_large_file_that_is_sorted_by_answer_has_every_answer(tmp_path):
    labels = np.sort(np.random.default_rng(0).zipf(1.5, 200_000) % 900)
    shards = np.array_split(np.arange(len(labels)), len(labels) // 128)
    split = EncodedSplit(EncodedRows(Location.of(tmp_path), np.zeros(len(labels), ENTRY)), shards)
    sampled = labels[split.sample(labels).positions]
    assert set(sampled) == set(labels) and len(sampled) < 20_000
