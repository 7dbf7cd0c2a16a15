"""What a release's run holds, as MLflow's own client reads it."""

import json
from importlib.metadata import version

import mlflow.data
import pytest
from mlflow import MlflowClient

from cfr_ray import Agent
from cfr_ray.registry.home import Home
from cfr_ray.registry.run_data import RunData, dataset_inputs
from cfr_ray.registry.store import Registry
from tests import tiny


def run_of(agent, release):
    uri = Registry(Home(agent.home), agent.name).tracking_uri
    client = MlflowClient(uri, uri)
    return client, client.get_run(client.get_model_version(agent.name, str(release)).run_id)


def test_a_run_has_its_data_duration_and_version_and_no_row(trained, domains):
    _, run = run_of(trained, 2)
    datasets = {each.dataset.name: each.dataset for each in run.inputs.dataset_inputs}
    rows = {name: json.loads(each.profile)["num_rows"] for name, each in datasets.items()}
    assert rows == {"colour.train": 24, "colour.test": 9}
    assert mlflow.data.get_source(datasets["colour.train"]).uri == str(domains["colour"])
    assert mlflow.data.get_source(datasets["colour.test"]).uri.endswith("test.jsonl")
    assert b"what colour" not in (trained.home / "mlflow.db").read_bytes()
    assert run.data.tags["cfr.version"] == version("cfr-ray")
    assert run.info.end_time - run.info.start_time >= 1000 * run.data.metrics["training_seconds"]
    assert run.data.params["train.learning_rate"] == "0.02"
    assert not [key for key in run.data.params if key.startswith(("serve.", "lear."))]


def test_a_dataset_on_a_tracking_server_names_no_domain():
    data = RunData("secret", "train", "/data/secret", "ab" * 32, 3, False)
    (only,) = dataset_inputs([data], named=False)
    assert "secret" not in json.dumps(only.to_dictionary())


@pytest.fixture
def two_heads(tmp_path, chat_model):
    """Release 1 learns `hidden`, release 2 is a reroute, and release 3 learns `kept`."""

    def learn(name, **options):
        rows = [{"question": f"{name} {n % 2} {n}", "answer": f"a{n % 2}"} for n in range(20)]
        tiny.write_rows(file := tmp_path / f"{name}.jsonl", rows)
        settings = {"data.holdout": 0.2, "review.margin": 100, **options.pop("overrides", {})}
        agent.promote(agent.learn(file, overrides=settings, **options).release)

    agent = Agent(home=tmp_path / "home")
    lasting = {"backbone.model": chat_model, "expert.kind": "head", "router.text_embedder": None}
    learn("hidden", config="cpu-text", overrides=lasting)
    agent.reroute()
    learn("kept")
    return agent


def test_steps_are_releases_and_a_purge_deletes_the_domains_datasets(two_heads):
    client, run = run_of(two_heads, 3)
    run_id, evaluation = run.info.run_id, two_heads.evaluate()
    table = client.load_table(run.info.experiment_id, "evaluation/matrix.json", [run_id])
    assert (list(table), list(table.release)) == (["release", "hidden", "kept"], [1, 3])
    assert list(table.hidden) == [row[0] for row in evaluation.matrix]
    assert sorted(p.step for p in client.get_metric_history(run_id, "accuracy/hidden")) == [1, 3]
    assert [point.step for point in client.get_metric_history(run_id, "MFN")] == [3]
    assert run.data.params["expert.kind"] == "head"
    assert not [key for key in run.data.params if key.startswith(("train.", "expert.rank"))]
    assert not [key for key in run_of(two_heads, 2)[1].data.params if key.startswith("data.")]

    two_heads.forget("hidden", purge=True)
    database = (two_heads.home / "mlflow.db").read_bytes()
    assert not [text for text in (b"hidden.t", b"hidden.jsonl", b"/hidden") if text in database]
    runs = client.search_runs([run.info.experiment_id])
    names = {each.dataset.name for run in runs for each in run.inputs.dataset_inputs}
    assert names == {"kept.train", "kept.test"}
