"""What differs on a GPU. `pytest -m gpu` runs these alone."""

import numpy as np
import pytest
import torch

from cfr_ray import Agent
from cfr_ray.config.settings import Settings
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import question_sample
from cfr_ray.data.weights import Weights
from cfr_ray.inference.batch_sampler import choose_row_by_row, choose_together
from cfr_ray.inference.engine import Engine
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Sampling
from cfr_ray.methods.base import load_method
from cfr_ray.routing.ridge import cholesky_solve
from cfr_ray.routing.router import Route, Router
from tests import tiny
from tests.cluster.loopback import ROOT
from tests.inference.test_batch_sampler import mixed_rows, random_logits
from tests.plain import Plain
from tests.processes import python


def gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")(test))


def test_the_gpu_benchmark_runs_on_a_machine_without_ray():
    others = "bitsandbytes deepspeed fastapi mlflow ray"
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({others.split()}))
sys.path.insert(0, {str(ROOT / "benchmarks")!r})
sys.argv[1:] = ["--tiny"]
runpy.run_module("gpu", run_name="__main__")
"""
    printed = python(code).stdout
    assert printed.count("× as fast") == 10 + torch.cuda.is_available()
    assert printed.count("Reads by the host: 1 against") == 8


@gpu
def test_tokens_are_chosen_as_on_a_cpu_and_with_no_wait():
    rows, logits = mixed_rows(200), random_logits(200).bfloat16().float()
    on_gpu = logits.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        tokens = choose_together(on_gpu, rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert tokens.tolist() == choose_row_by_row(logits, rows).tolist()


@gpu
def test_the_solve_equals_numpys():
    features = np.random.default_rng(0).normal(size=(300, 200))
    gram, right = features.T @ features, features[:5].T.copy()
    found = cholesky_solve(gram, right, gpu=True)
    np.testing.assert_allclose(found, np.linalg.solve(gram, right), atol=1e-10)


@gpu
def test_mixed_experts_answer_as_peft_does_on_a_cpu(llava, tmp_path):
    settings = Settings(backbone={"model": str(llava), "dtype": "float32"})
    engine = Engine(lambda: load_method(settings).runner(torch.device("cuda")), settings.generate)
    folders = {n: tiny.save_adapter(llava, tmp_path / n, ord(n), projector=n == "a") for n in "ab"}
    experts = {
        name: Weights(name, {file.name: file.read_bytes() for file in folder.iterdir()}.copy)
        for name, folder in folders.items()
    }
    expert_set = ExpertSet(1, Router((), settings.router, {}), experts, 128)
    asked = [("a", "what colour"), ("b", "which bin is this the sign of"), ("a", "say")]
    requests = [
        Request(
            question_sample(text, [Picture("red", tiny.png())]),
            expert_set,
            sampling=Sampling(6),
            route=Route({name: 1.0}, {}, 0.0),
        )
        for name, text in asked
    ]
    engine.run(requests)
    expected = [Plain(llava, folders[name]).answer(text, [tiny.png()]) for name, text in asked]
    assert [request.generation.text.strip() for request in requests] == expected


@gpu
def test_two_domains_share_a_gpu_in_bfloat16(as_for_users, llava, domains, tmp_path):
    agent = Agent(home=tmp_path)
    overrides = {
        **tiny.LASTING,
        **tiny.TRAINING,
        "backbone.model": llava,
        "cluster.gpus_per_worker": 0.4,
        "router.kind": "ridge",
        "train.dtype": "bfloat16",
        "train.gradient_checkpointing": True,
    }
    agent.learn(domains["bins"], domains["colour"], config="cpu", overrides=overrides)
    assert agent.evaluate().metrics["MFN"] > 80
