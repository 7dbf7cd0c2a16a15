"""The scorer `judge`. The stand-in says yes to an answer that has all of the reference's words."""

import json
import shutil

import pytest

from benchmarks.stand_in_teacher import StandInTeacher, judge_by_words
from cfr_ray import Agent, InputError, TeacherError
from cfr_ray.cli.main import run
from tests import talk, tiny

SAID = {name: f"see the page on {name}" for name in talk.INTENTS["bank"]}
TRAIN = [row | {"answer": SAID[row["answer"]]} for row in talk.rows("bank")]
TEST = [
    {"question": "I forgot my PIN today", "answer": "the page on pin"},
    {"question": "I lost my debit card today", "answer": "page on lost_card"},
    {"question": "what is my balance today", "answer": SAID["balance"]},
    {"question": "move money to savings today", "answer": "call the branch"},
]
JUDGE = {"data.scorer": "judge", "teacher.model": "big"}


@pytest.fixture
def teacher():
    with StandInTeacher({}) as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("data") / "bank").mkdir()
    tiny.write_rows(folder / "train.jsonl", TRAIN)
    tiny.write_rows(folder / "test.jsonl", TEST)
    return folder


@pytest.fixture(scope="module")
def learned(tmp_path_factory, chat_model, bank):
    agent = Agent(home=tmp_path_factory.mktemp("judged") / "home")
    settings = {"backbone.model": chat_model, "expert.kind": "head", "router.reject_rate": 0}
    agent.learn({"kitchen": talk.rows("kitchen")}, config="cpu-text", overrides=settings)
    with StandInTeacher({}) as teacher:
        done = agent.learn(bank, overrides=JUDGE, teacher=teacher.url)
    assert done.evaluation.matrix[-1][-1] == 75 and done.evaluation.strict == {"bank": 25}
    assert len(teacher.requests) == 3
    return agent


@pytest.fixture
def agent(learned, tmp_path):
    return Agent(home=shutil.copytree(learned.home, tmp_path / "home"))


@pytest.fixture
def other_test(tmp_path):
    rows = [row | {"answer": f"{row['answer']} page"} for row in TEST]
    tiny.write_rows(file := tmp_path / "new.jsonl", rows)
    return f"bank={file}"


def test_unchanged_answers_are_scored_with_no_teacher_and_from_the_release_alone(agent, tmp_path):
    shutil.rmtree(agent.home / "teacher")
    agent.evaluate(rows=tmp_path / "rows.jsonl")
    assert [row["score"] for row in tiny.read_rows(tmp_path / "rows.jsonl")] == [1, 1, 1, 0]
    done = agent.forget("kitchen")
    assert done.promoted and done.evaluation.matrix[-1] == [75]
    assert "75.0" in (agent.report(page := tmp_path / "report.html") and page.read_text())


def test_a_repeat_costs_nothing_until_the_model_changes_or_a_purge(agent, teacher, other_test):
    with pytest.raises(InputError, match="--teacher URL"):
        agent.evaluate(other_test)
    for url in (teacher.url, teacher.url, None):
        assert agent.evaluate(other_test, teacher=url).matrix == [[75]]
    assert len(teacher.requests) == 4
    agent.evaluate(other_test, teacher=teacher.url, overrides={"teacher.model": "bigger"})
    assert len(teacher.requests) == 8
    agent.forget("kitchen", purge=True)
    with pytest.raises(InputError, match="no verdict on 4 of"):
        agent.evaluate(other_test)


def test_an_unclear_verdict_is_an_error_and_only_it_is_asked_again(agent, teacher, other_test):
    teacher.judge = lambda texts: "maybe" if "pin" in texts["answer"] else judge_by_words(texts)
    with pytest.raises(TeacherError, match="no verdict on 1 of"):
        agent.evaluate(other_test, teacher=teacher.url)
    teacher.judge = judge_by_words
    assert agent.evaluate(other_test, teacher=teacher.url).matrix == [[75]]
    assert len(teacher.requests) == 5


def test_the_review_goes_by_the_judge_and_releases_nothing_without_it(agent, teacher, capsys):
    command = ["relabel", "bank", f"{SAID['pin']}=ask a friend", "--home", str(agent.home)]
    assert run(command) == 2 and "--teacher URL" in capsys.readouterr().err
    teacher.fail(503)
    assert run([*command, "--teacher", teacher.url]) == 1
    assert agent.status().challenger == 2
    teacher.fail(times=0)
    assert run([*command, "--teacher", teacher.url]) == 3
    assert "bank fell from 75.0 to 50.0" in capsys.readouterr().out


def test_learn_asks_for_the_teacher_before_it_trains(agent, bank):
    with pytest.raises(InputError, match="it will give new answers"):
        agent.learn(f"second={bank}", overrides=JUDGE)


def test_nothing_of_a_barred_domain_is_sent(agent, teacher, other_test, tmp_path):
    agent.reroute({"teacher.barred": "Kitchen"})
    rows = [{"question": "how do I make pancakes", "answer": "a recipe"}]
    for overrides, data in [({"teacher.barred": "bank"}, other_test), ({}, {"kitchen": rows})]:
        with pytest.raises(InputError, match=r"teacher\.barred keeps"):
            agent.evaluate(data, teacher=teacher.url, overrides=JUDGE | overrides)
    # A call's own bars lift none of the agent's, and a misrouted row shows its expert's answer.
    strays = agent.evaluate({"bank": rows}, teacher=teacher.url, overrides={"teacher.barred": "x"})
    assert strays.matrix == [[0]] and "went to kitchen count as wrong" in strays.warnings[-1]
    assert teacher.requests == []


def test_label_withholds_the_rows_nearest_to_a_barred_domain(agent, teacher, tmp_path):
    rows = [{"question": "how do I make pancakes"}, {"question": "I forgot my PIN"}]
    bar = {"teacher.barred": "kitchen"}
    done = agent.label(rows, tmp_path / "out.jsonl", teacher=teacher.url, overrides=bar)
    assert (done.rows, done.withheld, done.left) == (1, 1, 0)
    assert "pancakes" not in json.dumps(teacher.requests)


def test_evaluate_takes_what_label_wrote_and_counts_its_rows(agent, teacher, tmp_path):
    teacher.answers = {"I forgot my PIN": SAID["pin"]}
    done = agent.label([{"question": "I forgot my PIN"}], tmp_path / "o.jsonl", teacher=teacher.url)
    evaluation = agent.evaluate(f"bank={done.out}")
    assert (evaluation.matrix, evaluation.model_labelled) == ([[100]], {"bank": 1})


def test_predict_gives_no_score_that_only_the_judge_could(agent, bank):
    with pytest.warns(UserWarning, match="4 rows have no score"):
        assert not any("score" in row for row in agent.predict(bank))


def test_a_loras_held_out_rows_are_judged(chat_model, teacher, tmp_path):
    teacher.judge = lambda texts: "yes"
    rows = [{"question": f"say word {n}", "answer": f"this is the word {n}"} for n in range(30)]
    settings = {"backbone.model": chat_model, **tiny.LASTING, **JUDGE, "train.max_steps": 1}
    agent = Agent(home=tmp_path / "home")
    settings["train.validation"] = 0.4
    agent.learn({"words": rows}, config="cpu-text", overrides=settings, teacher=teacher.url)
    held_out = agent._release("challenger").manifest.domains[0].held_out
    assert held_out.accuracy == 100 and len(teacher.requests) == held_out.rows > 0
