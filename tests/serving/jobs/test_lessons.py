"""A server learns from the teacher's answers in its log."""

import json
import shlex
import time
from pathlib import Path

import pytest

from benchmarks.stand_in_teacher import StandInTeacher
from cfr_ray import Agent
from cfr_ray.feedback.log.lines import models_digest
from cfr_ray.feedback.log.users import user_hash
from cfr_ray.heads.ledger import Ledger
from cfr_ray.registry.home import Home
from cfr_ray.registry.keys import user_secret
from cfr_ray.registry.store import Registry
from cfr_ray.serving.jobs.records import JobRequest
from cfr_ray.workflows.job import old_lessons
from tests import tiny
from tests.serving.jobs.taught import PACE, TaughtLog, learn_from, queue_of
from tests.serving.jobs.uploads import BANK, chat, jsonl, labelled
from tests.serving.local import serving


@pytest.fixture(autouse=True)
def small_heads(monkeypatch):
    monkeypatch.setattr("cfr_ray.workflows.learn.plan.WAVES", 32)


def registry_of(agent):
    return Registry(Home(agent.home), agent.name)


def log_for(agent, tmp_path):
    return TaughtLog(tmp_path / "log", models_digest(registry_of(agent).head().manifest.settings))


def learned(agent, log, outdated=None):
    jobs = learn_from(agent, log, outdated)
    assert [job.error for job in jobs] == [None] * len(jobs)
    return len(jobs)


def taught_answers(agent, name="bank"):
    release = registry_of(agent).release("champion")
    answers = Ledger.load(release.head_files(release.require_domain(name))).current_answers
    return {answer: answers.count(answer) for answer in answers}


def test_a_head_grows_by_new_rows_and_loses_those_that_were_taken_back(
    empty, tmp_path, monkeypatch
):
    log = log_for(empty, tmp_path)
    first = log.teach(BANK, range(8))
    early = log.answer("please close my account", "balance")
    log.feedback(early, answer="close")
    log.answer("I lost my credit card 0", "card")
    log.answer("a long one", "card", finish_reason="length")
    log.answer("a rude one", "I can't help with that")
    assert learned(empty, log) == 2
    assert taught_answers(empty) == {"card": 8, "balance": 8, "loan": 8, "close": 1}
    (domain,) = empty.status().domains
    assert (domain.rows, domain.model_labelled, domain.via) == (25, 24, "head")
    registry = registry_of(empty)
    assert registry.head().manifest.defaults.router_for("bank").by_name
    assert registry.version(registry.head().number).tags["model_labelled.bank"] == "24"
    assert not [*empty.home.glob("jobs/**/*rows.jsonl")]
    assert learned(empty, log) == 0

    log.feedback(first[0], answer="stolen")
    inbox = empty.inbox(tmp_path / "log")
    assert (inbox.by_teacher, inbox.turned_away, inbox.corrections) == (28, 0, {"bank": 1})
    assert learned(empty, log) == 1
    assert empty.ask(first[0].question, expert="bank").answer == "stolen"
    assert empty.inbox(tmp_path / "log").corrections == {}

    # The teacher renames a label, and repeats the answer that a person has corrected.
    changed = {"loan": time.time()}
    log.teach({"mortgage": BANK["loan"], "card": BANK["card"]}, range(4, 14))
    log.answer(first[0].question, "card")
    monkeypatch.setattr(old_lessons, "KEPT", 2)
    assert learned(empty, log, changed) == 1
    expected = {"card": 13, "balance": 8, "mortgage": 10, "close": 1, "stolen": 1}
    assert taught_answers(empty) == expected
    assert empty.status().domains[0].model_labelled == 31
    (paired,) = registry.head().manifest.domain("bank").paired
    assert paired.before < 50 < paired.after
    assert [bool(each.ended) for each in empty.releases().releases].count(True) == 2

    empty.forget("bank")
    assert learned(empty, log, changed) == 0


def test_a_persons_rows_stay_and_an_erased_persons_rows_are_found(empty, tmp_path):
    (file := tmp_path / "bank.jsonl").write_bytes(labelled(BANK))
    empty.learn(f"bank={file}")
    log = log_for(empty, tmp_path)
    log.teach({"card": BANK["loan"]}, range(2))
    log.teach(BANK, range(5, 13))
    user = user_hash(user_secret(registry_of(empty)), "ann")
    log.answer("my card was swallowed", "card", user=user, release=registry_of(empty).head().number)
    assert learned(empty, log) == 1
    assert taught_answers(empty) == {"card": 14, "balance": 13, "loan": 13}
    assert not registry_of(empty).head().manifest.defaults.router_for("bank").by_name

    (rows,) = empty.erase_user(tmp_path / "log", "ann", out=tmp_path / "erased").learned
    assert "--purge" in shlex.split(rows.command)
    empty.forget("bank", rows=rows.file, purge=True)
    assert taught_answers(empty)["card"] == 13

    changed = {None: time.time()}
    log.teach(BANK, range(13, 21))
    assert learned(empty, log, changed) == 1
    assert taught_answers(empty) == {"card": 13, "balance": 13, "loan": 13}
    assert empty.status().domains[0].model_labelled == 24


def test_a_server_learns_a_new_task_and_a_correction_of_its_teacher(empty, tmp_path):
    answers = {text.format(n): label for label, text in BANK.items() for n in range(8)}
    options = {"log": str(tmp_path / "log"), "poll_seconds": 0.1}
    with (
        StandInTeacher(answers) as teacher,
        serving(empty, teacher=teacher.url, **options) as server,
    ):
        server.learner.pace, create = PACE, server.openai.chat.completions.create
        replies = [create(model="gpt-4.1-mini", messages=tiny.user(text)) for text in answers]
        server.log.writer.flush(60)
        server.learner.catch_up()
        server.http.post("/v1/feedback", json={"id": replies[0].id, "answer": "stolen"})
        server.learner.catch_up()
        assert server.http.get("/v1/inbox").json()["learned"] == 1
    expected = {"card": 7, "balance": 8, "loan": 8, "stolen": 1}
    assert taught_answers(empty, replies[0].cfr["task"]) == expected


@pytest.fixture
def trains(tmp_path, llava):
    values = tiny.TRAINING | {"train.epochs": 3, "train.min_steps": 0, "train.deepspeed": False}
    training = {f"domains.say.{key}": value for key, value in values.items()}
    config = tiny.write_config(tmp_path, llava, tiny.SMALL | training | {"expert.kind": "lora"})
    (agent := Agent(home=tmp_path / "home")).serve(learn=True, config=config)
    return agent


def words(numbers):
    names = tiny.WORDS.split()
    return [(f"say {c} {names[n]}", c) for n in numbers for c in ("red", "green", "blue")]


def test_a_lora_is_extended_from_the_log_and_measured_beside_the_champion(trains, tmp_path):
    log = log_for(trains, tmp_path)
    user = user_hash(user_secret(registry_of(trains)), "ann")
    for numbers in (range(8), range(8, 16)):
        for question, answer in words(numbers):
            log.answer(question, answer, "say", user=user if question == "say red what" else None)
        assert learned(trains, log) == 1
    domain = registry_of(trains).release("champion").require_domain("say")
    assert (domain.is_trained, domain.model_labelled, len(domain.paired)) == (True, 48, 1)
    (rows,) = trains.erase_user(tmp_path / "log", "ann", out=tmp_path / "erased").learned
    assert json.loads(Path(rows.file).read_text())["question"] == "say red what"


def test_a_second_job_extends_a_lora_whose_test_rows_went_with_the_first(trains):
    def job(train, test=None, **fields):
        with jobs.staging() as folder:
            for name, numbers in (("train", train), ("check", test or ())):
                (folder / name).mkdir()
                (folder / name / "a.jsonl").write_bytes(jsonl(chat(*row) for row in words(numbers)))
            data = {"data": "train/a.jsonl", "test_data": test and "check/a.jsonl"}
            request = JobRequest(domain="say", files=(f"file-{'0' * 24}",), **data, **fields)
            return jobs.wait(jobs.submit(folder, request).id, 600)

    with queue_of(trains) as jobs:
        assert job(range(8), [8]).status == "succeeded"
        new_data = {"extend": True, "settings": {"train.corrections": 0}}
        for train, test, rows in ((range(9, 12), [12, 13], 6), (range(14, 18), None, 2)):
            done = job(train, test, **new_data)
            assert (done.status, done.error) == ("succeeded", None)
            domain = jobs.registry.release("champion").require_domain("say")
            assert [each.rows for each in domain.paired] == [f"{rows} test rows"]
            assert (domain.score.rows, domain.score.unanswered) == (rows, 0)
        unmeasured = job([18], **new_data)
        assert unmeasured.error.code == "failed_review"
        assert "Send a validation_file" in unmeasured.error.message
