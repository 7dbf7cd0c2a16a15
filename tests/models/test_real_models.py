"""SmolVLM and SmolLM2 against plain transformers. They are downloaded on first use."""

import numpy as np
import pytest

from cfr_ray.config.settings import GenerateSettings, RouterSettings
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import question_sample
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.routing.router import Router
from tests import tiny
from tests.plain import Plain

SMALL = {"longest_edge": 256}


@pytest.mark.parametrize(
    ("model", "backbone", "options", "cases"),
    [
        (
            "HuggingFaceTB/SmolVLM-256M-Instruct",
            {"image_size": 256},
            {
                "do_image_splitting": False,
                "size": SMALL,
                "max_image_size": SMALL,
                "image_seq_len": 16,
            },
            [("What colour is this?", [tiny.png(), tiny.png("blue")]), ("Name a fruit.", [])],
        ),
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            {},
            {},
            [("What is the capital of France?", []), ("Count to five.", [])],
        ),
    ],
    ids=["SmolVLM", "SmolLM2"],
)
def test_features_and_answers_equal_plain_transformers(runner_for, model, backbone, options, cases):
    runner, plain = runner_for(model, backbone), Plain(model, processor_options=options)
    expert_set = ExpertSet(1, Router((), RouterSettings(), {}), {}, 128)
    requests = [
        Request(
            question_sample(q, [Picture("i", d) for d in images]), expert_set, "base", Sampling(6)
        )
        for q, images in cases
    ]
    Engine(lambda: runner, GenerateSettings()).run(requests)
    for case, request in zip(cases, requests, strict=True):
        assert request.generation.text.strip() == plain.answer(*case)
        np.testing.assert_allclose(request.row.features["prompt"], plain.feature(*case), atol=2e-3)
