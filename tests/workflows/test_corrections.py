"""Corrections to a LoRA. Those to a head are with the other tests of the real embedder."""

import json

import pytest
from mlflow import MlflowClient

from tests import tiny

QUICK = {"train.learning_rate": 0.005, "train.dtype": "float32", "train.deepspeed": False}


def fixes(folder, *rows):
    folder.mkdir()
    for number, (_, image, _) in enumerate(rows):
        (folder / f"{number}.png").write_bytes(image)
    lines = ({"question": q, "image": f"{n}.png", "answer": a} for n, (q, _, a) in enumerate(rows))
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder


def test_a_lora_is_fixed_and_stops_there_and_what_broke_is_counted(agent, tmp_path):
    """The tiny tower cannot tell one red picture from another, so the red test rows break."""
    red = tiny.png("red", "new")
    released = agent.learn(
        f"colour={fixes(tmp_path / 'f', ('what colour', red, 'blue'))}",
        extend=True,
        overrides=QUICK,
    )
    assert agent.ask("what colour", red, release="challenger").answer == "blue"
    now = released.evaluation.matrix[-1][1]
    assert dict(released.corrections) == {"given": 1, "fixed": 1, "broken": round(9 - 0.09 * now)}
    assert now < 100 and released.evaluation.metrics["BWT"] == pytest.approx((now - 100) / 2)
    assert not released.promoted and released.warnings == []
    client = MlflowClient(*[f"sqlite:///{agent.home}/mlflow.db"] * 2)
    version = client.get_model_version("default", "3")
    assert json.loads(version.tags["corrections"]) == dict(released.corrections)
    assert "1 given, 1 fixed" in version.description and not {*"*|"} & {*version.description}
    assert len(client.get_metric_history(version.run_id, "loss")) < 100


@pytest.mark.parametrize("router", ["gaussian", "ridge"])
def test_a_misrouted_row_reaches_its_domain_whose_expert_needs_no_training(agent, tmp_path, router):
    agent.reroute({"router.kind": router})
    row = "which bin is this", tiny.png("green", "bins1")
    answer = agent.ask(*row, expert="colour").answer
    assert agent.ask(*row).expert == "bins"
    before = agent.status().domains[1].expert_sha256
    released = agent.learn(f"colour={fixes(tmp_path / 'f', (*row, answer))}", extend=True)
    assert (released.corrections.fixed, released.domains[1].expert_sha256) == (1, before)
    assert agent.ask(*row, release="challenger").expert == "colour"
    assert agent.ask(row[0], tiny.png("red", "bins0"), release="challenger").expert == "bins"
