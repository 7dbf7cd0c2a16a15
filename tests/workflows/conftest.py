import shutil

import pytest

from cfr_ray import Agent
from tests import talk


@pytest.fixture(scope="session")
def heads(tmp_path_factory, chat_model):
    """Heads for bank and kitchen on the real text embedder. Its backbone has no weights."""
    root = tmp_path_factory.mktemp("talk")
    backbone = shutil.copytree(chat_model, root / "model", ignore=lambda *_: ["model.safetensors"])
    settings = {"backbone.model": backbone, "expert.kind": "head", "data.holdout": 0.1}
    agent = Agent(home=root / "home")
    data = {name: talk.rows(name) for name in talk.INTENTS}
    agent.learn(data, config="cpu-text", overrides=settings)
    return agent


@pytest.fixture
def own_heads(heads, tmp_path):
    """A copy of `heads`, to change."""
    return Agent(home=shutil.copytree(heads.home, tmp_path / "home"))
