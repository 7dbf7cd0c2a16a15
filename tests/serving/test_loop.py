"""The terminal's part of docs/loop.md, run as it is written, with the server in this process."""

import re
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path

import openpyxl

from cfr_ray import Agent
from cfr_ray.cli import commands
from cfr_ray.cli.main import run
from cfr_ray.serving import server as server_module
from tests import talk
from tests.processes import wait_until
from tests.serving.conftest import SORRY
from tests.serving.local import serving

PAGE = (Path(__file__).parents[2] / "docs/loop.md").read_text()
BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", PAGE.split("## From a terminal")[1], re.DOTALL)
COOKING = {row["question"]: row["answer"] for row in talk.rows("kitchen")}


def fill_in(file):
    """As the page asks of its reader. Return the questions."""
    book = openpyxl.load_workbook(file)
    rows = [*book.active.iter_rows(min_row=3)]  # The first after the header stays empty.
    for question, answer, *_ in rows:
        answer.value = COOKING[question.value]
    book.save(file)
    return [question.value for question, *_ in rows]


def test_the_loop_learns_a_correction_and_a_new_domain(embedded, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    agent, servers, labelled = Agent(home=shutil.copytree(embedded.home, "cfr-home")), [], []
    (_, serve), *blocks = BLOCKS

    @contextmanager
    def running(home, name, reference, overrides, *_):
        options = {key.removeprefix("serve."): value for key, value in overrides.items()}
        with serving(agent, poll_seconds=0.1, **options) as server:
            servers.append(server)
            yield server.url

    def answers(questions):
        reply = servers[0].openai.completions.create(model="auto", prompt=list(questions))
        return [choice.text for choice in reply.choices]

    def health(key):
        return servers[0].http.get("/health").json()[key]

    def in_a_second_terminal():
        answers(COOKING)
        for language, code in blocks:
            if language == "python":
                exec(code.replace("http://127.0.0.1:8000", servers[0].url), {})
                continue
            for program, *arguments in map(shlex.split, code.splitlines()):
                if sheet := re.search(r"=(\S+\.xlsx)", " ".join(arguments)):
                    labelled.extend(fill_in(sheet[1]))
                if arguments[0] == "promote":
                    wait_until(lambda: health("canary") == 4)
                assert program == "cfr" and run(arguments) == 0
        wait_until(lambda: health("release") == 4)
        given = dict(zip(labelled, answers(labelled), strict=True))
        assert SORRY not in given.values() and len(given.items() & COOKING.items()) >= 15

    monkeypatch.setattr(server_module, "running", running)
    monkeypatch.setattr(commands, "wait_for_stop", in_a_second_terminal)
    assert run(shlex.split(serve)[1:]) == 0
    assert (
        f"cfr learn bank={tmp_path}/todo/corrections/bank.jsonl --extend" in capfd.readouterr().out
    )
    after = agent.inbox("log")
    assert (after.corrections, after.learned) == ({}, 1)
    assert not {text for group in after.groups for text in group.examples} & {*labelled}
