"""`cfr label`, against the stand-in over real HTTP."""

import json
import os
import threading
from datetime import datetime
from unittest.mock import Mock

import pytest

from benchmarks.stand_in_teacher import Refusal, StandInTeacher, asked_in
from cfr_ray import Agent, DataError, InputError, TeacherError
from cfr_ray.cli.main import run
from cfr_ray.config.settings import DataSettings
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.teacher import budget
from tests import tiny

QUESTIONS = [f"what is {number} doubled" for number in range(12)]
ANSWERS = {question: str(2 * number) for number, question in enumerate(QUESTIONS)}


@pytest.fixture
def teacher():
    with StandInTeacher(dict(ANSWERS)) as stand_in:
        yield stand_in


@pytest.fixture
def out(tmp_path):
    return tmp_path / "labelled" / "out.jsonl"


@pytest.fixture
def questions(tmp_path):
    (file := tmp_path / "sums.csv").write_text("\n".join(["question", *QUESTIONS, QUESTIONS[0]]))
    return file


@pytest.fixture
def label(teacher, out, tmp_path):
    def call(data, settings=None, **options):
        overrides = {"teacher.model": "big", **(settings or {})}
        agent = Agent(home=tmp_path / "home")
        return agent.label(data, out, teacher=teacher.url, overrides=overrides, **options)

    return call


def answers_in(file):
    return [(row["question"], row["answer"]) for row in tiny.read_rows(file)]


def as_learned(path):
    checker = Checker(DataSettings())
    train, test = checker.domain(find_files(Location.of(path)))
    assert not checker.problems and not checker.usage.warnings
    return train, test


def test_rows_come_in_order_with_the_mark_and_are_paid_for_once(label, teacher, questions, out):
    done = label(questions, system="Reply with a number.")
    assert answers_in(out) == [*ANSWERS.items(), (QUESTIONS[0], "0")]
    assert all(row["model_labelled"] is True for row in tiny.read_rows(out))
    assert (done.rows, done.asked, done.left, done.completion_tokens) == (13, 12, 0, 12)
    assert teacher.requests[0]["messages"][0]["content"] == "Reply with a number."
    assert label(questions, system="Reply with a number.").asked == 0
    assert len(teacher.requests) == 12


def test_learn_reads_the_output_as_it_would_the_labelled_data(label, teacher, domains, out):
    with StandInTeacher.from_files(domains["mixed"]) as knowing:
        teacher.answers = knowing.answers
    label(domains["mixed"])
    for ours, theirs in zip(as_learned(out), as_learned(domains["mixed"]), strict=True):
        assert ours.checksum == theirs.checksum and len(ours)


def test_images_alone_and_pages_of_a_document_can_be_labelled(label, teacher, tmp_path, out):
    (folder := tmp_path / "photos").mkdir()
    tiny.picture("red", 0).save(folder / "a.png")
    pages = [tiny.picture("green", 0), tiny.picture("blue", 0)]
    pages[0].save(folder / "b.tiff", save_all=True, append_images=pages[1:])
    teacher.answers = lambda body: f"{len(asked_in(body)[1])} pages"
    label(folder, {"data.question": "how many pages"})
    rows = as_learned(out)[0]
    assert [(len(row.images), *row.answers) for row in rows] == [(1, "1 pages"), (2, "2 pages")]


def test_conversations_and_tool_calls_are_kept_whole(label, teacher, out):
    call = '<tool_call>\n{"name": "freeze", "arguments": {"card": 7}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "freeze", "parameters": {}}}]
    roles = ("system", "user", "assistant", "user")
    messages = [{"role": role, "content": f"turn {at}"} for at, role in enumerate(roles)]
    teacher.answers = lambda body: call
    label([{"messages": messages, "tools": tools}])
    assert teacher.requests == [{"messages": messages, "tools": tools, "model": "big"}]
    (sample,) = as_learned(out)[0]
    assert (sample.answers, len(sample.turns), len(sample.tools)) == ((call,), 4, 1)


def test_a_persons_answer_is_kept_and_not_marked(label, teacher, out):
    label([{"question": QUESTIONS[1], "answer": "two"}, {"question": QUESTIONS[2], "answer": None}])
    assert answers_in(out) == [(QUESTIONS[1], "two"), (QUESTIONS[2], "4")]
    assert ["model_labelled" in row for row in tiny.read_rows(out)] == [False, True]
    assert len(teacher.requests) == 1


def test_it_goes_on_after_a_spent_budget(teacher, questions, out, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(budget, "datetime", Mock(now=lambda zone: datetime(2026, 1, 1)))
    command = f"label {questions} --out {out} --teacher {teacher.url} --set teacher.model=big"
    command = [*command.split(), "--home", str(tmp_path / "home")]
    assert run([*command, "--set", "teacher.daily_requests=5"]) == 1
    assert "budget of 5 requests a day is spent" in capsys.readouterr().out
    assert len(teacher.requests) == len({*answers_in(out)}) == 5
    assert run(command) == 0
    assert dict(answers_in(out)) == ANSWERS and len(teacher.requests) == 12


def test_failed_rows_are_named_and_only_they_are_asked_again(label, teacher, questions, out):
    def refuse_some(body):
        if (question := asked_in(body)[0]) == QUESTIONS[3]:
            raise Refusal(400, "Too long.")
        return "" if question == QUESTIONS[4] else ANSWERS[question]

    teacher.answers = refuse_some
    done = label(questions)
    assert done.left == 2 and all("sums.csv row" in problem for problem in done.problems)
    assert "Too long" in str(done.problems) and "empty" in str(done.problems)
    teacher.answers = ANSWERS
    assert label(questions).asked == 2 and dict(answers_in(out)) == ANSWERS


def test_it_goes_on_after_a_crash_in_the_middle_of_a_write(label, teacher, questions, out):
    label(questions)
    (journal,) = out.parent.glob(".*")
    lines = journal.read_bytes().split(b"\n")
    journal.write_bytes(b"\n".join([*lines[:8], lines[8][:20]]))
    out.unlink()
    assert label(questions).asked == 5 and dict(answers_in(out)) == ANSWERS
    assert label(questions).asked == 0


def test_a_teacher_that_is_down_is_not_sent_every_row(label, teacher, out):
    teacher.fail(503)
    with pytest.raises(TeacherError, match="HTTP 503"):
        label([{"question": f"row {n}"} for n in range(200)], {"teacher.retries": 0})
    assert len(teacher.requests) < 20 and not os.listdir(out.parent)


def test_no_other_file_is_replaced(label, teacher, questions, out):
    label(questions)
    written = out.read_text()
    with pytest.raises(InputError, match="13 of its rows are from other data"):
        label([{"question": "something else"}])
    out.write_text(corrected := written.replace('"22"', '"twenty-two"'))
    with pytest.raises(InputError, match="was changed after"):
        label(questions)
    next(out.parent.glob(".*")).unlink()
    with pytest.raises(InputError, match="it exists"):
        label(out)
    assert out.read_text() == corrected and len(teacher.requests) == 12


def test_a_second_run_on_the_same_file_is_refused(label, teacher, questions):
    asked, refused = threading.Event(), threading.Event()
    teacher.answers = lambda body: str(asked.set() or refused.wait(60))
    (first := threading.Thread(target=label, args=[questions])).start()
    try:
        assert asked.wait(60)
        with pytest.raises(InputError, match="another `label`"):
            label(questions)
    finally:
        refused.set()
        first.join()


def test_nothing_is_sent_for_bad_rows_or_a_barred_name(label, teacher, questions):
    with pytest.raises(DataError, match="image not found"):
        label([{"question": "fine"}, {"question": "what", "image": "gone.png"}])
    with pytest.raises(InputError, match=r"teacher\.barred keeps sums"):
        label(questions, {"teacher.barred": "SUMS"})
    assert teacher.requests == []


def test_a_schema_goes_to_the_teacher_and_prose_in_its_place_is_left(label, teacher, out):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    teacher.answers = {"a": json.dumps({"n": 1}), "b": "It is two."}
    assert label([{"question": "a"}, {"question": "b"}], schema=schema).left == 1
    assert teacher.requests[0]["response_format"]["json_schema"]["schema"] == schema
    assert answers_in(out) == [("a", '{"n": 1}')]
