import pytest
import torch

from cfr_ray.method import load_method
from cfr_ray.settings import Settings


@pytest.fixture(scope="session")
def runner_for():
    def load(model, backbone=None, **sections):
        settings = Settings(backbone={"model": str(model), **(backbone or {})}, **sections)
        return load_method(settings).runner(torch.device("cpu"))

    return load


@pytest.fixture(scope="session")
def runner(runner_for, llava):
    return runner_for(llava)
