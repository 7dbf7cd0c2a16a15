"""An agent on a tracking server whose login denies by default.

The server here is a database behind a client that refuses what MLflow's login does.
`tests/cluster/test_login.py` runs the real one.
"""

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

from cfr_ray import Agent, NotFoundError
from cfr_ray.errors import StorageError
from cfr_ray.registry import store
from cfr_ray.registry.embedded import open_store
from cfr_ray.registry.home import Home
from tests import talk

DELETING = {
    "model": ("delete_registered_model_alias", "delete_model_version_tag"),
    "experiment": ("delete_run", "restore_run"),
}


@pytest.fixture
def refused(monkeypatch, tmp_path):
    """The names of the calls that the server denies. It always denies a missing model."""
    names = set()

    class Strict(MlflowClient):
        def __getattribute__(self, name):
            if name in names:
                raise MlflowException("Permission denied", PERMISSION_DENIED)
            return super().__getattribute__(name)

        def get_registered_model(self, name):
            if not self.search_registered_models(f"name = '{name}'"):
                raise MlflowException("Permission denied", PERMISSION_DENIED)
            return super().get_registered_model(name)

        def create_experiment(self, name, _):
            return super().create_experiment(name, (tmp_path / name).as_uri())

    server = Home(tmp_path / "server")
    server.create()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", open_store(server, "default"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "MlflowClient", Strict)
    return names


@pytest.fixture
def learn(refused, chat_model):
    def learn(name):
        settings = {"backbone.model": chat_model, "expert.kind": "head", "review.margin": 100}
        return Agent().learn({name: talk.rows(name)}, config="cpu-text", overrides=settings)

    return learn


def test_a_first_learn_works_and_a_forbidden_agent_is_never_taken_for_a_new_one(learn, refused):
    with pytest.raises(NotFoundError, match="learned nothing yet"):
        Agent().status()
    learn("bank")
    before = Agent().releases()
    for calls in (["get_registered_model"], ["get_registered_model", "get_experiment_by_name"]):
        refused.update(calls)
        for command in (Agent().status, lambda: learn("kitchen"), lambda: Agent().gc(0)):
            with pytest.raises(StorageError, match="denied access to agent default"):
                command()
    refused.clear()
    assert Agent().releases() == before


def test_a_forbidden_model_with_no_experiment_is_left_as_it_is(learn, refused):
    MlflowClient().create_registered_model("default", {"owner": "another"})
    refused.add("get_registered_model")
    with pytest.raises(StorageError, match="a model default that you may not read"):
        learn("bank")
    model = MlflowClient().get_registered_model("default")
    assert (model.tags, model.latest_versions) == ({"owner": "another"}, [])


def test_deleting_without_manage_says_so_and_changes_nothing(learn, refused):
    learn("bank")
    learn("kitchen")
    agent = Agent()
    before = agent.releases()
    commands = [
        lambda: agent.gc(0),
        lambda: agent.forget("bank", purge=True),
        lambda: agent.forget("bank", rows=talk.rows("bank")[:1], purge=True),
        agent.rollback,
    ]
    for calls in DELETING.values():
        refused.update(calls)
        for command in commands:
            with pytest.raises(StorageError, match=r"needs MLflow's MANAGE .* nothing was changed"):
                command()
        refused.clear()
    assert agent.releases() == before
    assert agent.gc(0).ended == [1]
