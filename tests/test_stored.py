"""What earlier versions stored must go on working."""

import json
import shutil
from collections import Counter
from pathlib import Path

import mlflow
import pytest

from cfr_ray import Agent, DataError
from cfr_ray.data.location import Location
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.feedback.log.reading import read_log
from cfr_ray.heads.head import HeadKind
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Manifest, StoredTest
from cfr_ray.registry.store import Registry
from cfr_ray.serving.figures.history import TaskHistory
from tests import tiny


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored/format-1.tar.xz", tmp_path, filter="data")
    monkeypatch.setenv("CFR_BACKBONE_FOLDER", str(tmp_path / "backbone"))
    return tmp_path


@pytest.mark.parametrize("folder", ["home", "export"])
def test_format_1_answers(stored, folder):
    agent = Agent(home=stored / folder)
    assert agent.evaluate().matrix == [[100, None], [100, 100]]
    for question, expected in (("which bin is this", "no"), ("what colour", "green")):
        assert agent.ask(question, tiny.png("green")).answer == expected


def test_format_1_moments_and_records_make_a_new_release(stored):
    released = Agent(home=stored / "home").reroute()
    assert (released.champion, released.evaluation.matrix[-1]) == (3, [100, 100])


def test_format_1_records_give_their_rows_and_take_a_correction(stored, monkeypatch):
    monkeypatch.setattr(StoredTest, "read_again", lambda *_: None)  # Their paths may exist here.
    agent = Agent(home=stored / "home")
    agent.evaluate(rows=stored / "rows.jsonl")
    first = tiny.read_rows(stored / "rows.jsonl")[0]
    assert (first["id"], first["question"], first["answer"], first["score"]) == (1, None, "yes", 1)
    row = {"question": "which bin is this", "image": tiny.data_uri(tiny.png("green"))}
    answer = agent.ask(row["question"], tiny.png("green"), expert="colour").answer
    assert agent.learn({"colour": [row | {"answer": answer}]}, extend=True).corrections.fixed == 1


def test_format_1_classifies(stored, monkeypatch):
    monkeypatch.setenv("CFR_BACKBONE_FOLDER", str(stored / "vit"))
    assert Agent("lear", stored / "home").ask(images=tiny.png("green")).answer == "no"


def test_format_1_domains_are_skipped_when_learned_again(stored):
    data = tiny.write_domain(stored / "colour", "what colour", ["red", "green", "blue"])
    assert Agent(home=stored / "home").learn(data, overrides=tiny.TRAINING).learned == []


def test_the_mlflow_model_of_format_1_loads(stored, monkeypatch):
    Agent(home=stored / "home").status()  # Opening a copy points it at its own artifacts.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{stored}/home/mlflow.db")
    model = mlflow.pyfunc.load_model("models:/default@champion")
    assert model.predict([{"question": "what colour", "image": tiny.png()}]).answer[0] == "red"


def test_a_format_1_agent_learns_on_as_it_did(stored):
    data = tiny.write_domain(stored / "mixed", "say how many", ["a", "of", "the"], images=False)
    agent = Agent(home=stored / "home")
    assert agent.learn(data, overrides={"train.max_steps": 1}).domains[-1].via == "lora"
    agent.export(stored / "out", release="challenger")
    manifest = json.loads((stored / "out/manifest.json").read_text())
    assert (manifest["format"], manifest["settings"]["router"]["text_embedder"]) == (4, None)


def test_a_stored_agent_gets_the_safe_defaults(stored):
    agent = Agent(home=stored / "home")
    assert agent.ask("what colour", expert="colour").answer == "I need an image to answer that."
    manifest = json.loads((stored / "export/manifest.json").read_text())
    for settings in (manifest["settings"], manifest["defaults"]):
        settings["backbone"]["model"] = "Qwen/Qwen3-VL-8B-Instruct"
        settings["expert"]["projector"], settings["generate"]["max_tokens"] = "lora", 512
        settings["review"]["margin"] = 100
    new = Manifest.load({"manifest.json": json.dumps(manifest).encode()}).defaults
    assert (new.router.refusal, new.review.margin) == ("I can't help with that.", 5)
    assert (new.expert.projector, new.generate.max_tokens) == (True, None)


def test_a_stored_domain_is_trained_again_by_replace(stored):
    data = tiny.write_domain(stored / "colour", "what colour", ["red", "green", "blue"])
    done = Agent(home=stored / "home").learn(data, replace=True, overrides=tiny.TRAINING)
    assert done.learned == ["colour"] and done.promoted


def with_embedders(archive, target, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored" / archive, target, filter="data")
    folders = {"BACKBONE": "backbone", "TEXT_EMBEDDER": "text", "IMAGE_EMBEDDER": "vit"}
    for name, folder in folders.items():
        monkeypatch.setenv(f"CFR_{name}_FOLDER", str(target / folder))
    return target


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    return with_embedders("format-2.tar.xz", tmp_path, monkeypatch)


@pytest.mark.parametrize("folder", ["home", "export"])
def test_format_2_answers_by_head_by_lora_and_by_fallback(format_2, folder):
    agent = Agent(home=format_2 / folder)
    answers = [
        agent.ask("which bin is this", tiny.png("green", "bins49")),
        agent.ask("what colour", tiny.png("green", "colour49")),
        agent.ask("say a word"),
    ]
    assert [(each.answer, each.via) for each in answers] == [
        ("no", "head"),
        ("green", "lora"),
        ("Sorry.", "fallback"),
    ]


def test_format_2_moments_and_records_make_a_new_release(format_2):
    assert Agent(home=format_2 / "home").reroute().evaluation.matrix[-1] == [100, 100]


def test_format_3_has_its_merged_domain_its_pin_and_its_log(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "stored/format-3.tar.xz", tmp_path, filter="data")
    monkeypatch.setenv("CFR_BACKBONE_FOLDER", str(tmp_path / "backbone"))
    agent = Agent(home=tmp_path / "home")
    assert agent.inbox(tmp_path / "log").corrections == {"both": 1}
    assert agent.reroute().evaluation.matrix[-1] == [100, 100]
    rows = [{"question": "what colour", "answer": answer} for answer in ("red", "blue")]
    replaced = agent.learn({"third": rows}, replace=True, overrides={"train.max_steps": 1})
    assert dict(replaced.earlier_corrections["third"]) == {"kept": 0, "lost": 1}
    for each in (agent, Agent(home=tmp_path / "export")):
        answer = each.ask("which bin is this", tiny.png("green"), expert="bins")
        assert (answer.answer, answer.expert) == ("no", "both")
        assert each.ask("what colour", tiny.png("blue", "pinned")).expert == "third"


def test_format_4_has_its_corrections_its_new_label_and_its_ledger(tmp_path, monkeypatch):
    with_embedders("format-4.tar.xz", tmp_path, monkeypatch)
    question = "which bin is this"
    agent, fixed = Agent(home=tmp_path / "home"), (question, tiny.png("green", "fix"))
    for each in (agent, Agent(home=tmp_path / "export")):
        assert each.ask(*fixed).answer == "other"
        assert each.ask(question, tiny.png("blue", "none")).via == "fallback"
        assert each.ask("what colour", tiny.png("green", "colour49")).answer == "lime"
        assert each.ask("what colour").answer == "I need an image to answer that."
    assert agent.ask(*fixed, release=1).answer == "no"  # Its router is solved again.
    data = tiny.write_domain(tmp_path / "bins", question, ["yes", "no", "word"], train=45)
    assert agent.forget("bins", rows=data).forgotten_rows == 45
    assert agent.learn(data, replace=True).earlier_corrections["bins"].kept == 2


def test_a_format_2_head_extends_and_is_relabelled_as_it_is_until_it_is_replaced(format_2):
    def kind():
        release = Registry(Home(agent.home), "default").release("challenger")
        return release.readout(release.require_domain("bins")).head.kind

    agent, question = Agent(home=format_2 / "home"), "which bin is this"
    data = tiny.write_domain(format_2 / "bins", question, ["yes", "no", "word"], first=100)
    head = {"expert.kind": "head", "train.corrections": 0, "review.margin": 10}
    assert agent.learn(data, extend=True, overrides=head).promoted
    assert agent.relabel("bins", "no=nope").promoted and kind() == HeadKind()
    assert agent.ask(question, tiny.png("green", "bins49")).answer == "nope"
    with pytest.raises(DataError, match="An earlier version kept no hashes"):
        agent.forget("bins", rows=[{"question": question}])
    assert agent.forget("bins", rows=data).forgotten_rows == 24
    agent.learn(data, replace=True, overrides=head)
    assert kind().waves


def test_log_format_2_has_its_decisions_verdicts_and_figures(tmp_path):
    archive = Path(__file__).parent / "stored/log-format-2.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    folder = LogFolder(Location.of(tmp_path / "log"))
    log = read_log(folder, "default", "28a83ba5a00d")
    kept = [line.takeover for line in log.requests if line.takeover]
    decisions = Counter(each.decision for each in kept)
    assert decisions == {"hand_over": 19, "answer": 6, "audit": 2, "stand_in": 2}
    late = [each for each in kept if (each.task, each.decision) == ("colour", "hand_over")]
    assert [(each.own.answer, each.agreed) for each in late] == [("red", True), ("red", False)]
    assert len(log.feedback) == 4 and not log.warnings
    (history := TaskHistory(folder, "default")).close()
    assert history.tasks(bool)["bank"].total.audit == 2
