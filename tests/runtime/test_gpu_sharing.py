"""What encoders and training workers ask of GPUs. Ray is replaced by a count of what they hold."""

from types import SimpleNamespace

import pytest
import torch

from cfr_ray import CfrError, Settings
from cfr_ray.runtime import gpu_wait, resources
from cfr_ray.runtime.executor import TrainingPlan
from cfr_ray.runtime.on_ray import side_by_side
from cfr_ray.runtime.serve_state import ServeState


def pretend_gpus(patch, gpus, held=0):
    patch.setattr(resources, "is_private", lambda: True)
    ray = SimpleNamespace(
        cluster_resources=lambda: {"CPU": 16, "GPU": gpus},
        available_resources=lambda: {"GPU": gpus - held},
        nodes=lambda: [{"Alive": True, "Resources": {"CPU": 16}}],
    )
    patch.setattr(resources, "ray", ray)


@pytest.mark.parametrize(
    ("gpus", "workers", "expected"),
    [(1, 1, [[0, 1, 2]]), (2, 1, [[0, 2], [1]]), (3, 2, [[0, 1, 2]]), (8, 2, [[0], [1], [2]])],
)
def test_domains_train_side_by_side_only_where_there_are_gpus_for_it(
    monkeypatch, gpus, workers, expected
):
    pretend_gpus(monkeypatch, gpus)
    plans = [TrainingPlan(Settings(train={"workers": workers}), None, n) for n in range(3)]
    assert [[plan.folder for plan in own] for own, _ in side_by_side(plans)] == expected


def test_the_encoders_leave_room_for_a_solve(monkeypatch):
    pretend_gpus(monkeypatch, 2)
    encoders = resources.Workers.plan(Settings(), None, "encode.workers")
    assert encoders.count == 2 and 0.5 < encoders.reserved_gpus() <= 1 - resources.ROUTER_PART


@pytest.mark.parametrize(("wanted", "told"), [(2, 1), (1, 0)])
def test_a_wait_for_a_servers_gpu_is_told(monkeypatch, caplog, wanted, told):
    pretend_gpus(monkeypatch, 2, held=0.99)
    monkeypatch.setattr(gpu_wait, "serve_state", lambda: ServeState(gpus={"cfr-xray": 0.99}))
    gpu_wait.announce_wait(wanted)
    assert caplog.text.count("Waiting for a GPU") == caplog.text.count("cfr-xray holds") == told


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")
def test_a_gpu_that_torch_cannot_use_is_named(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    with pytest.raises(CfrError, match=r"Ray counts a GPU on .*, but torch .* cannot use it"):
        resources.Workers(1, 1, 1, 1).take_device()
