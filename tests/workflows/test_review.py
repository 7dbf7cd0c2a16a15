"""Nothing goes live unmeasured, and `--replace` loses nothing in silence."""

import json
import random

import pytest

from cfr_ray.cli.main import run
from tests import talk, tiny

FIXES = {"I want to speak to a human": "agent", "move money to savings": "balance"}
TRAVEL = [
    {"question": f"{opening}{question} {city}", "answer": answer}
    for opening in talk.OPENINGS
    for city in ("Rome", "Oslo", "Lima", "Cairo")
    for question, answer in (("book a flight to", "flight"), ("find a hotel in", "hotel"))
]


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def shuffled(rows):
    answers = random.Random(0).sample([row["answer"] for row in rows], len(rows))
    return [row | {"answer": answer} for row, answer in zip(rows, answers, strict=True)]


def as_rows(fixes):
    return [{"question": question, "answer": answer} for question, answer in fixes.items()]


def test_a_replaced_domain_is_judged_on_the_test_rows_that_it_had(own_heads, tmp_path, capsys):
    junk = write(tmp_path / "junk.jsonl", TRAVEL)
    command = ["learn", f"bank={junk}", "--replace", "--home", str(own_heads.home)]
    assert run(command) == 3
    assert "bank fell from 100.0 to 0.0" in capsys.readouterr().out
    assert run(command) == 3  # It skips the domain, whose release still waits.
    assert own_heads.ask("I forgot my PIN").answer == "pin"
    own_heads.rollback()
    assert run([*command, "--set", "review.mode=manual"]) == 0


def test_a_domain_with_no_test_rows_is_judged_on_held_out_training_rows(own_heads):
    assert own_heads.learn({"travel": TRAVEL}).promoted
    assert own_heads.learn({"travel": TRAVEL[2:]}, replace=True).promoted
    junk = own_heads.learn({"travel": shuffled(TRAVEL)}, replace=True)
    assert junk.failed_review and "on held-out training rows, fell from 100.0" in junk.reason


def test_a_changed_expert_that_cannot_be_scored_waits(own_heads):
    own_heads.learn({"travel": TRAVEL})
    fixed = own_heads.learn({"travel": as_rows({"rent a car": "car"})}, extend=True)
    assert fixed.failed_review and "no test rows to score it on" in fixed.reason


@pytest.mark.parametrize("holdout", [0, 0.3])
def test_a_new_expert_that_is_no_better_than_its_commonest_answer_waits(own_heads, holdout):
    chance = random.Random(0)
    answers = chance.choices(["yes", "no"], [3, 1], k=80)
    rows = [{"question": f"sign {chance.random()}", "answer": answer} for answer in answers]
    noise = own_heads.learn({"noise": rows}, overrides={"data.holdout": holdout})
    assert noise.failed_review and "no better than always giving" in noise.reason
    assert noise.champion == 2


def test_a_head_keeps_its_corrections_through_replace_with_no_file(own_heads):
    loose = {"review.margin": 100}
    own_heads.learn({"bank": as_rows(FIXES)}, extend=True, overrides=loose)
    for first in (1, 2):
        done = own_heads.learn({"bank": talk.rows("bank")[first:]}, replace=True, overrides=loose)
        assert dict(done.earlier_corrections["bank"]) == {"kept": 2, "lost": 0}
        assert {question: own_heads.ask(question).answer for question in FIXES} == FIXES
    assert own_heads.gc(0).ended and own_heads.status().problems == []

    renamed = [
        row | {"answer": row["answer"].replace("balance", "sum")} for row in talk.rows("bank")
    ]
    done = own_heads.learn({"bank": renamed}, replace=True, overrides=loose)
    assert dict(done.earlier_corrections["bank"]) == {"kept": 1, "lost": 1}
    assert "1 of its 2 earlier corrections no longer hold" in done.warnings[-1]

    done = own_heads.learn({"bank": renamed}, replace=True, overrides={"train.corrections": 0})
    assert dict(done.earlier_corrections["bank"]) == {"kept": 0, "lost": 1}


@pytest.mark.parametrize("is_there", [True, False])
def test_a_lora_keeps_the_corrections_whose_file_is_still_there(agent, domains, tmp_path, is_there):
    quick = tiny.TRAINING | {"train.deepspeed": False}
    row = {
        "question": "what colour",
        "image": tiny.data_uri(tiny.png("red", "new")),
        "answer": "no",
    }
    file = write(tmp_path / "fixes.jsonl", [row])
    assert agent.learn(f"colour={file}", extend=True, overrides=quick).corrections.fixed == 1
    if not is_there:
        file.unlink()
    done = agent.learn(domains["colour"], replace=True, overrides=quick | {"train.seed": 1})
    assert dict(done.earlier_corrections["colour"]) == {"kept": is_there, "lost": not is_there}
    answer = agent.ask("what colour", tiny.png("red", "new"), release="challenger").answer
    assert answer == ("no" if is_there else "red")
