"""A real `mlflow server` whose login denies by default. It needs `pip install 'mlflow[auth]'`."""

import os
from importlib.util import find_spec

import pytest
import requests
from mlflow import MlflowClient

from cfr_ray import Agent, NotFoundError
from cfr_ray.errors import StorageError
from cfr_ray.registry.embedded import EXPERIMENT_PREFIX
from tests import talk
from tests.cluster.loopback import answers
from tests.processes import free_port, started, wait_until

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(not find_spec("flask_wtf"), reason="MLflow's auth extra is not installed"),
]

PASSWORD = os.urandom(12).hex()
CONFIG = f"""[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///users.db
admin_username = admin
admin_password = {PASSWORD}
auth_cache_ttl_seconds = 600
"""


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "auth.ini").write_text(CONFIG)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = ["-m", "mlflow", "server", "--app-name=basic-auth", "--host=127.0.0.1"]
    command += [f"--port={port}", "--workers=1", "--backend-store-uri=sqlite:///server.db"]
    variables = {
        "MLFLOW_AUTH_CONFIG_PATH": str(tmp_path / "auth.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": os.urandom(12).hex(),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with started(command, tmp_path, **variables) as mlflow:
        wait_until(lambda: answers(f"{url}/health") or mlflow.process.poll() is not None)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield url


def test_an_owner_learns_and_deletes_and_others_are_told_what_they_lack(
    server, chat_model, monkeypatch
):
    def as_admin(path, **fields):
        reply = requests.post(f"{server}/api/{path}", json=fields, auth=("admin", PASSWORD))
        reply.raise_for_status()

    def grant(kind, name, level):
        fields = {"resource_type": kind, "resource_id": name, "permission": level}
        if level != "READ":
            as_admin("3.0/mlflow/users/permissions/revoke", username="colleague", **fields)
        as_admin("3.0/mlflow/users/permissions/grant", username="colleague", **fields)

    def learn(name):
        settings = {"backbone.model": chat_model, "expert.kind": "head", "review.margin": 100}
        Agent().learn({name: talk.rows(name)}, config="cpu-text", overrides=settings)

    for user in ("owner", "colleague"):
        as_admin("2.0/mlflow/users/create", username=user, password=PASSWORD)
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "owner")
    with pytest.raises(NotFoundError, match="learned nothing yet"):
        Agent().status()
    learn("bank")
    experiment = MlflowClient().get_experiment_by_name(f"{EXPERIMENT_PREFIX}default")

    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "colleague")
    for level in ("READ", "EDIT"):
        for part in (("experiment", experiment.experiment_id), ("registered_model", "default")):
            if level == "READ":
                with pytest.raises(StorageError, match="denied access to agent default"):
                    learn("kitchen")
            else:
                assert Agent().ask("I forgot my PIN", force=True).answer == "pin"
            grant(*part, level)
    learn("kitchen")
    before = Agent().releases()
    for command in (lambda: Agent().gc(0), lambda: Agent().forget("bank", purge=True)):
        with pytest.raises(StorageError, match="needs MLflow's MANAGE"):
            command()
    assert len(before.releases) == 2 and Agent().releases() == before

    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "owner")
    collected = Agent().gc(0)
    assert collected.ended == [1] and collected.artifacts_deleted > 0
    Agent().forget("bank", purge=True)
    assert [domain.name for domain in Agent().status().domains] == ["kitchen"]
