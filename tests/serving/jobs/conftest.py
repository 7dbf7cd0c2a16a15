import shutil

import pytest

from cfr_ray import Agent
from tests import tiny


@pytest.fixture(scope="session")
def empty_home(tmp_path_factory, llava):
    folder = tmp_path_factory.mktemp("empty")
    values = {"expert.kind": "head", "router.reject_rate": 0, **tiny.SMALL}
    # The server is never entered: asking for it is what makes the empty agent.
    Agent(home=folder / "home").serve(learn=True, config=tiny.write_config(folder, llava, values))
    return folder / "home"


@pytest.fixture
def empty(empty_home, tmp_path):
    return Agent(home=shutil.copytree(empty_home, tmp_path / "the home"))
