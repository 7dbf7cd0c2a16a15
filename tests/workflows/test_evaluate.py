import json
import shutil

import pandas
import pytest

from cfr_ray import Agent, DataError, InputError, SettingsError
from cfr_ray.routing.gaussian import Gaussian
from cfr_ray.workflows.evaluate.orders import choose_orders
from tests import browser, tiny

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def graded(trained, exported, domains, tmp_path_factory):
    """Colour's expert again, under references that only a loose scorer accepts."""
    root = tmp_path_factory.mktemp("graded")
    agent = Agent(home=shutil.copytree(trained.home, root / "home"))
    folder = shutil.copytree(domains["colour"], root / "colour")
    rows = tiny.read_rows(folder / "test.jsonl")
    rows[0]["answer"] += f" | {MARKUP}"
    rows[1] |= {"answer": MARKUP, "id": "=1+1"}
    (folder / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"domains.colour.data.scorer": "any", "review.margin": 100}
    agent.learn(folder, adapter=exported / "experts/colour", replace=True, overrides=settings)
    return agent, folder


def test_changing_a_scorer_needs_no_model_and_no_test_file(graded, monkeypatch):
    agent, _ = graded
    monkeypatch.setenv("CFR_BACKBONE_FOLDER", "/no/model/here")
    assert agent.evaluate().matrix[-1] == pytest.approx([100, 800 / 9])
    exact = agent.evaluate(overrides={"data.scorer": "exact"})
    assert exact.matrix == [[100, None], [100, 100], [100, pytest.approx(700 / 9)]]
    loose = agent.evaluate(overrides={"domains.colour.data.scorer": "dcl-rs"})
    assert loose.strict == {"colour": pytest.approx(700 / 9)}
    assert loose.matrix[-1] == pytest.approx([100, 700 / 9])
    for key in ("domains.color.data.scorer", "data.question"):
        with pytest.raises(SettingsError, match=key):
            agent.evaluate(overrides={key: "exact"})


def test_the_report_shows_wrong_answers_as_text_and_questions_only_on_request(graded, tmp_path):
    (agent, folder), file = graded, tmp_path / "report.html"
    agent.report(file)
    assert MARKUP not in file.read_text() and "what colour" not in file.read_text()
    for text in ("colour: 1 of 9 wrong", "id =1+1, colour/test.jsonl row 2, images/25.png"):
        assert text in file.read_text()
    agent.report(file, mistakes=3)
    with browser.page_at(file.as_uri()) as page:
        lines = page.locator("#mistakes article div").all_inner_texts()
        assert lines == ["what colour", f"Expected {MARKUP}", "Answer green", "Expert colour"]
        assert page.locator("#mistakes td").all_text_contents()[1:] == [MARKUP, "green", "colour"]
        assert page.locator("#mistakes img").evaluate("image => image.naturalWidth") == 16
    hidden = folder.rename(folder.with_name("hidden"))
    try:
        assert "has gone or changed" in agent.report(file, mistakes=3).warnings[0]
    finally:
        hidden.rename(folder)


def test_each_test_row_is_written_with_its_score_and_stays_text(graded, tmp_path):
    (agent, folder), lines = graded, tmp_path / "rows.jsonl"
    agent.evaluate(rows=lines)
    rows = tiny.read_rows(lines)
    assert [row["domain"] for row in rows] == ["bins"] * 9 + ["colour"] * 9
    assert [row for row in rows if row["score"] < 1] == [
        {"id": "=1+1", "domain": "colour", "question": "what colour", "reference": MARKUP}
        | {"answer": "green", "expert": "colour", "confidence": None, "score": 0}
        | {"file": "colour/test.jsonl row 2", "images": ["images/25.png"], "finish_reason": "stop"}
    ]
    agent.evaluate(f"colour={folder}", rows=tmp_path / "rows.csv")
    table = pandas.read_csv(tmp_path / "rows.csv")
    assert (list(table), table.id[1], table.score.sum()) == (list(rows[0]), "'=1+1", 8)
    predicted = agent.predict(folder)
    assert [(each["reference"], each["score"]) for each in predicted] == [
        (each["reference"], each["score"]) for each in rows[9:]
    ]
    for out in (folder / "test.jsonl", tmp_path / "rows.txt"):
        with pytest.raises(InputError, match="--rows"):
            agent.evaluate(rows=out)


def test_new_test_files_are_scored_against_a_release(trained, exported, tmp_path):
    answers = ["red", "green", "purple"]
    new = tiny.write_domain(tmp_path / "new", "what colour", answers, train=0, test=6, first=50)
    evaluation = Agent(home=exported).evaluate(f"colour={new / 'test.jsonl'}")
    assert evaluation.matrix == [[pytest.approx(400 / 6)]]
    assert (evaluation.stages, evaluation.routing) == ([2], {"colour": 100})
    (tmp_path / "bad.jsonl").write_text('{"question": "q"}')
    with pytest.raises(DataError, match="row 1: no answer"):
        trained.evaluate(tmp_path / "bad.jsonl")


def test_every_order_sums_in_that_order_so_the_check_can_fail(agent, monkeypatch):
    orders = agent.evaluate(orders="all").orders
    assert (orders.count, orders.rows_routed_differently) == (2, 0)
    assert (orders.metrics["MFN"].mean, orders.metrics["MFN"].deviation) == (100, 0)

    solve = Gaussian.solve

    def favouring_the_last(self, domains):
        arrays = solve(self, domains)
        for view in ("text", "image"):
            arrays[f"{view}.biases"][-1] -= 100
        return arrays

    monkeypatch.setattr(Gaussian, "solve", favouring_the_last)
    monkeypatch.setattr("cfr_ray.workflows.evaluate.orders.answer_lacking", lambda *_: None)
    orders = agent.evaluate(orders="all").orders
    assert (orders.rows_routed_differently, orders.unanswered) == (18, 9)
    assert orders.routing["bins"].deviation == 50


def test_a_number_of_orders_is_a_seeded_sample_without_repeats():
    names = list("abcdefgh")
    assert len(set(choose_orders(names, "50"))) == 50
    assert choose_orders(names, 50) == choose_orders(names, 50)
    assert len(choose_orders(names[:5], "all")) == len(choose_orders(names[:5], 999)) == 120
    for wanted in ("all", 0, "some"):
        with pytest.raises(InputError, match="--orders"):
            choose_orders(names, wanted)


@pytest.mark.parametrize("family", ["llava", "internvl"])
def test_the_papers_presets_run_end_to_end(family, llava, domains, tmp_path):
    model = llava if family == "llava" else tiny.save_internvl(tmp_path / "model")
    agent, data = Agent(home=tmp_path / "home"), domains["mixed"]
    released = agent.learn(
        f"Med={data}", config=f"{family}-dcl", overrides={"backbone.model": model}
    )
    assert set(released.evaluation.strict) == {"Med"}
    agent.promote(released.release)  # Random weights may learn too little to pass the review.
    agent.export(tmp_path / "out")
    expert = json.loads((tmp_path / "out/experts/Med/adapter_config.json").read_text())
    settings = json.loads((tmp_path / "out/manifest.json").read_text())["settings"]
    assert (expert["r"], expert["lora_dropout"], len(expert["modules_to_save"])) == (32, 0.05, 1)
    assert (settings["train"]["epochs"], settings["router"]["kind"]) == (3, "ridge")
    assert agent.ask("say how many", tiny.png(), max_tokens=3).expert == "Med"
