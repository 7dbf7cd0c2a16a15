"""The last block of Qwen2.5-VL 3B's vision tower gives states that float16 cannot hold."""

import numpy as np
import pytest
import torch

from cfr_ray import Settings
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import question_sample
from cfr_ray.methods.base import load_method
from tests import tiny
from tests.models import families


@pytest.mark.parametrize("encoded_in", ["float16", "float32"])
def test_an_overflow_in_the_tower_leaves_features_and_embeddings_finite(tmp_path, encoded_in):
    families.save(tmp_path, *families.APART["qwen2_5_vl"]())

    def runner(dtype):
        settings = Settings(backbone={"model": str(tmp_path), "dtype": dtype})
        return load_method(settings).runner(torch.device("cpu"))

    def overflow(block, inputs, states):
        return states.float().index_fill(1, torch.tensor([3]), 1e5).to(states.dtype)

    encoder = runner(encoded_in)
    encoder.backbone.model.model.visual.blocks[-1].register_forward_hook(overflow)
    (row,) = encoder.encode([question_sample("what", [Picture("red", tiny.png())])])
    assert all(np.isfinite(view).all() for view in row.features.values())
    assert runner("float16").model.inputs([row.tensors]).embeds.isfinite().all()
