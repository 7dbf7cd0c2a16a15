import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from mlflow import MlflowClient
from sklearn.linear_model import Ridge

from cfr_ray import Agent, DataError, InputError, SettingsError
from cfr_ray.methods.lora.runner import LoraRunner
from cfr_ray.runtime.locks import changing
from cfr_ray.workflows.learn import release, steps
from tests import tiny
from tests.plain import Plain
from tests.processes import python


def test_both_domains_are_learned_and_the_first_is_intact(trained):
    evaluation = trained.evaluate()
    assert (evaluation.domains, evaluation.stages) == (["bins", "colour"], [1, 2])
    assert evaluation.matrix == [[100, None], [100, 100]]
    assert evaluation.routing == {"bins": 100, "colour": 100}
    assert evaluation.metrics == {"MFT": 100, "MFN": 100, "MAA": 100, "BWT": 0}
    first, second = trained.status(release=1), trained.status()
    assert (second.release, second.champion, second.domains[0].rows) == (2, 2, 24)
    assert first.domains[0] == second.domains[0]  # Reading checks the bytes against this checksum.
    assert trained.ask("which bin is this", tiny.png("green")).answer == "no"


def test_an_expert_answers_the_same_in_plain_peft(trained, exported, llava, domains):
    plain = Plain(llava, exported / "experts/colour")
    for question, images in tiny.asked(domains["colour"], "test")[:3] + tiny.asked(
        domains["mixed"], "test"
    ):
        assert trained.ask(question, images, expert="colour", force=True).answer == plain.answer(
            question, images
        )


def test_mlflow_has_the_settings_the_loss_curve_and_the_review(trained):
    client = MlflowClient(*[f"sqlite:///{trained.home}/mlflow.db"] * 2)
    version = client.get_model_version_by_alias("default", "champion")
    run = client.get_run(version.run_id)
    losses = [point.value for point in client.get_metric_history(version.run_id, "loss")]
    assert len(losses) == 48 and losses[-1] < losses[0] / 10
    assert (run.data.params["train.epochs"], run.data.metrics["MFN"]) == ("8", 100)
    assert version.tags["accuracy.colour"] == "100.0" and "accuracy.bins" not in version.tags
    assert "bins: accuracy 100.0 → 100.0" in version.description
    assert "learn colour" in version.description


def test_the_home_holds_no_training_questions_or_pixels(trained, domains):
    stored = b"".join(file.read_bytes() for file in trained.home.rglob("*") if file.is_file())
    for question, (image,) in tiny.asked(domains["bins"], "train") + tiny.asked(
        domains["colour"], "train"
    ):
        assert question.encode() not in stored and image[60:120] not in stored
    assert not [file for file in (trained.home / "cache").rglob("*") if file.is_file()]


def test_ridge_from_stored_moments_equals_scikit_learn_on_plain_features(
    agent, llava, domains, tmp_path
):
    released = agent.reroute({"router.kind": "ridge"})
    folder = tmp_path / agent.export(tmp_path / "out", release=released.release).folder / "router"
    weights = safetensors.numpy.load_file(folder / "router.safetensors")["weights"]
    plain, rows = (
        Plain(llava),
        tiny.asked(domains["bins"], "train") + tiny.asked(domains["colour"], "train"),
    )
    features = np.array([plain.feature(*row) for row in rows], np.float64)
    ridge = Ridge(0.1, fit_intercept=False).fit(features, np.eye(2).repeat(24, 0))
    np.testing.assert_allclose(weights, ridge.coef_.T, atol=1e-4)
    scores = agent.ask(*rows[0], release=released.release).scores
    np.testing.assert_allclose(list(scores.values()), ridge.predict(features[:1])[0], atol=1e-4)


def test_two_learns_at_once_both_land_and_the_order_leaves_no_trace(
    monkeypatch, trained, exported, llava, domains, tmp_path
):
    def enrol(name):
        return Agent(home=tmp_path / "home").learn(
            domains[name] / "train.jsonl",
            config="cpu",
            overrides={"backbone.model": llava, **tiny.LASTING},
            adapter=exported / "experts" / name,
        )

    commit = release.commit

    def with_the_other_waiting(*arguments):
        """`colour` holds the agent's lock, and goes on once `bins` waits for it."""
        if not others:
            others.append(pool.submit(enrol, "bins"))
            assert waiting.wait(120)
        return commit(*arguments)

    def announced(registry):
        if others:
            waiting.set()
        return changing(registry)

    others, waiting = [], threading.Event()
    monkeypatch.setattr(release, "commit", with_the_other_waiting)
    monkeypatch.setattr(steps, "changing", announced)
    with ThreadPoolExecutor() as pool:
        assert enrol("colour").release == 1
        last = others[0].result()
    assert [domain.name for domain in last.domains] == ["colour", "bins"]
    assert last.router_sha256 == trained.status().router_sha256
    assert last.evaluation.matrix == [[None, None], [None, None]]
    assert Agent(home=tmp_path / "home").ask("what colour", tiny.png("blue")).answer == "blue"


@pytest.mark.parametrize("file_is_there", [False, True])
def test_rows_that_a_new_domain_takes_are_answered_again_or_count_as_wrong(
    agent, exported, domains, tmp_path, file_is_there
):
    # A domain made of colour's very test rows takes most of them. Its expert has bins' answers.
    thief = shutil.copytree(domains["colour"], tmp_path / "thief") / "test.jsonl"
    real = domains["colour"] / "test.jsonl"
    hidden = real if file_is_there else real.rename(real.with_name("hidden"))
    try:
        released = agent.learn(f"thief={thief}", adapter=exported / "experts/bins")
    finally:
        hidden.rename(real)
    evaluation = released.evaluation
    taken = evaluation.traffic["colour"]["thief"]
    assert evaluation.unanswered == {"bins": 0, "colour": 0 if file_is_there else taken}
    assert evaluation.matrix[-1] == [100, pytest.approx(100 * (9 - taken) / 9), None]
    assert (released.promoted, released.champion, released.challenger) == (False, 2, 3)
    assert "colour fell from 100.0" in released.reason
    assert (agent.rollback().challenger, agent.promote(3).champion) == (2, 3)


def test_extend_adds_moments_and_tests_and_skips_bad_rows_on_request(agent, tmp_path):
    more = tiny.write_domain(
        tmp_path / "more", "what colour", ["red", "green", "blue"], train=6, first=99
    )
    with (more / "train.jsonl").open("a") as file:
        file.write('{"question": "no answer"}\n')
    before = agent.status().domains[1]
    gentle = {"train.max_steps": 1, "train.learning_rate": 1e-4, "train.deepspeed": False}
    gentle["train.corrections"] = 0
    released = agent.learn(f"colour={more}", extend=True, skip_bad_rows=True, overrides=gentle)
    after = released.domains[1]
    assert after.rows == 30 and after.expert_sha256 != before.expert_sha256
    # One gentle step can only score this well by starting from the old expert.
    assert released.evaluation.matrix[-1] == [100, 100]
    assert released.evaluation.traffic["colour"] == {"colour": 18}
    client = MlflowClient(*[f"sqlite:///{agent.home}/mlflow.db"] * 2)
    run = client.get_run(client.get_model_version("default", "3").run_id)
    assert (run.data.metrics["skipped_rows"], run.data.tags["skipped/no answer"]) == (1, "1")


def test_predict_answers_in_input_order_as_ask_does(trained, exported, domains, tmp_path):
    names = ["colour", "bins"] * 20
    rows = [
        {
            "id": 100 - n,
            "question": tiny.read_rows(domains[name] / "test.jsonl")[0]["question"],
            "image": str(domains[name] / f"images/{n * 7 % 33}.png"),
        }
        for n, name in enumerate(names)
    ]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    result = Agent(home=exported).predict(tmp_path / "in.json", tmp_path / "out.jsonl")
    assert result.experts == {"colour": 20, "bins": 20}
    for row, line in zip(rows, tiny.read_rows(tmp_path / "out.jsonl"), strict=True):
        asked = trained.ask(row["question"], row["image"])
        assert (line["id"], line["answer"], line["expert"]) == (
            row["id"],
            asked.answer,
            asked.expert,
        )
        assert line["familiarity"] == pytest.approx(asked.familiarity, abs=1e-2)


def test_the_same_learn_again_is_skipped(agent, domains):
    released = agent.learn(domains["colour"], overrides=tiny.TRAINING)
    assert (released.release, released.learned, released.warnings) == (2, [], [])
    released = agent.learn(domains["colour"], overrides={**tiny.TRAINING, "data.scorer": "any"})
    assert "keeps the test rows and scorer" in released.warnings[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "q", "answer": "a", "image": "gone.png"}, "row 2: image not found"),
        ({"question": "q", "answer": "a", "image": "bad.jsonl"}, "row 2: broken image"),
        ({"question": "q"}, "row 2: no answer"),
        ({"question": "q " * 600, "answer": "a"}, "row 2: too long for the model"),
    ],
)
def test_a_bad_row_in_a_later_domain_stops_all_before_training(
    agent, domains, tmp_path, row, cause
):
    (tmp_path / "bad.jsonl").write_text('{"question": "q", "answer": "a"}\n' + json.dumps(row))
    with pytest.raises(DataError, match=f"bad.jsonl {cause}"):
        agent.learn(domains["mixed"], tmp_path / "bad.jsonl")
    assert agent.status(release="challenger").release == 2


def test_conflicts_with_what_is_known_are_refused(agent, domains, tmp_path):
    wider = tiny.save_chat_model(tmp_path / "wider", head_dim=16)
    unfit = tiny.save_adapter(wider, tmp_path / "adapter", 0)
    for data, options, message in [
        (f"bins={domains['mixed']}", {}, "already learned from other data"),
        (domains["colour"], {}, "other training settings"),
        (domains["mixed"], {"extend": True}, "not learned yet"),
        (f"auto={domains['mixed']}", {}, "cannot name"),
        (domains["mixed"], {"adapter": unfit}, "does not fit"),
        (domains["mixed"], {"overrides": {"train.workers": 99}}, "Lower train.workers"),
    ]:
        with pytest.raises(InputError, match=message):
            agent.learn(data, **options)
    with pytest.raises(SettingsError, match="neither a folder nor a model"):
        Agent(home=tmp_path / "new").learn(
            domains["bins"], overrides={"backbone.model": "/no/such/model"}
        )
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("preset", ["cpu", "cpu-text"])
def test_a_real_model_learns_a_code_word(tmp_path, preset):
    seeing = preset == "cpu"
    folder = tiny.write_domain(
        tmp_path / "d", "Which bay?", ["zulu"] * 3, images=seeing, train=2, test=0
    )
    agent = Agent(home=tmp_path / "home")
    quick = {"train.epochs": 10, "train.learning_rate": 1e-3, "expert.projector": False}
    agent.learn(folder, config=preset, overrides=quick)
    question = ("Which bay?", [tiny.png()]) if seeing else ("Which bay? 7 red", [])
    assert agent.ask(*question, max_tokens=4).answer == "zulu"
    assert agent.ask(*question, max_tokens=4, expert="base").answer != "zulu"


@pytest.mark.parametrize("new_has_images", [False, True])
def test_a_view_that_a_domain_lacks_is_refused_before_training(
    agent, exported, domains, tmp_path, monkeypatch, new_has_images
):
    words = tiny.write_domain(tmp_path / "words", "say", ["a", "b", "c"], images=False, test=0)
    if new_has_images:
        agent.learn(words, adapter=exported / "experts/bins")
    monkeypatch.setattr(steps, "encode_domains", None)
    with pytest.raises(SettingsError, match=r"router\.view: words has no image view"):
        agent.learn(
            domains["mixed"] if new_has_images else words,
            overrides={"router.kind": "ridge", "router.view": "image"},
        )


def test_answers_follow_generate_max_tokens_and_the_unaffected_need_no_file(llava, tmp_path):
    answers = ["red of the bin", "yes", "no"]
    long = tiny.write_domain(tmp_path / "long", "what colour", answers)
    other = tiny.write_domain(tmp_path / "other", "say", answers, images=False, test=0)
    agent, lasting = Agent(home=tmp_path / "home"), {**tiny.LASTING, "review.margin": 100}
    first = {
        "backbone.model": llava,
        **lasting,
        **tiny.TRAINING,
        "train.epochs": 16,
        "generate.max_tokens": 3,
    }
    assert agent.learn(long, config="cpu", overrides=first).evaluation.matrix == [
        [pytest.approx(200 / 3)]
    ]

    def after(max_tokens):
        overrides = {
            "generate.max_tokens": max_tokens,
            "train.max_steps": 1,
            "train.seed": max_tokens,
        }
        evaluation = agent.learn(other, replace=True, overrides=overrides).evaluation
        return round(evaluation.matrix[-1][0]), evaluation.unanswered["long"]

    assert after(8) == (100, 0)
    (long / "test.jsonl").unlink()
    assert after(20) == (100, 0)
    assert after(2) == (67, 3)
    assert after(9) == (100, 0)


def test_ask_after_ctrl_c_does_not_finish_the_abandoned_answer(trained, monkeypatch):
    steps, step = [], LoraRunner.step

    def interrupted_once(self, tokens):
        steps.append(len(self.batch._answers))
        if len(steps) == 2:
            raise KeyboardInterrupt
        return step(self, tokens)

    expected = trained.ask("what colour", tiny.png()).answer
    monkeypatch.setattr(LoraRunner, "step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        trained.ask("say a word", expert="base", max_tokens=200)
    steps[2:] = []
    assert trained.ask("what colour", tiny.png()).answer == expected
    assert max(steps[2:]) == 1 and len(steps) < 6


def test_a_small_predict_starts_no_ray(exported, domains, tmp_path):
    code = f"""
import sys, cfr_ray
agent = cfr_ray.Agent(home={str(exported)!r})
predictions = agent.predict({str(domains["bins"])!r}, {str(tmp_path / "out")!r})
print(predictions.experts, "ray" in sys.modules)"""
    assert python(code).stdout.strip() == "{'bins': 9} False"
