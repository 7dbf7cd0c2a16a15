"""The commands that the product prints work when they are pasted."""

import ast
import html
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main

import cfr_ray
from cfr_ray import Agent, InputError
from cfr_ray.cli.commands import app
from cfr_ray.cli.main import run
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.runtime.in_process import InProcess
from cfr_ray.runtime.progress import Progress
from cfr_ray.workflows.begin import begin
from tests import tiny


def commands_in(text):
    return [shlex.split(each)[1:] for each in re.findall(r"\bcfr [a-z][^`<\n]*", text)]


@pytest.fixture
def cfr(capfd, tmp_path, monkeypatch):
    """Run a command in a folder that has no home."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, "".join(capfd.readouterr())

    return call


@pytest.fixture
def empty(tmp_path, chat_model):
    """An agent with no domain, under another name than the default, in a home that needs quotes."""
    agent = Agent("shop", tmp_path / "Ann's $home")
    config = tiny.write_config(tmp_path, chat_model, {"router.text_embedder": None})
    begin(agent._registry, RequestedSettings.of(config, None), InProcess(), Progress(shown=False))
    return agent


def messages_in(file):
    """Yield a module's strings, but for its docstrings and its options' help."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    exempt = {node.value for node in nodes if isinstance(node, ast.Expr)}
    exempt |= {node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "help"}
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in exempt:
            yield node


def test_no_message_spells_a_command_without_cfr_command():
    names = "|".join(typer.main.get_command(app).commands)
    root, command = Path(cfr_ray.__file__).parent, re.compile(rf"\bcfr (({names})\b|$)")
    spelled = [
        f"{file.relative_to(root)}:{node.lineno}"
        for file in root.rglob("*.py")
        for node in messages_in(file)
        if command.search(node.value)
    ]
    assert spelled == []
    assert not command.search((root / "report/page.html").read_text())


def test_the_commands_in_results_errors_and_the_report_can_be_pasted(cfr, empty, tmp_path):
    own = "--agent", "shop", "--home", empty.home
    rows = [{"question": f"bin {n % 2} {n}", "answer": f"b{n % 2}"} for n in range(20)]
    tiny.write_rows(data := tmp_path / "bins.jsonl", rows)
    (learn,) = commands_in(cfr("status", *own)[1])
    settings = "expert.kind=head", "review.mode=manual", "data.holdout=0.2"
    arguments = [data if word == "DATA" else word for word in learn]
    promote, rollback = commands_in(cfr(*arguments, *(f"--set={each}" for each in settings))[1])

    assert cfr("report", "--release", 2, "--out", "waits.html", *own)[0] == 0
    page = html.unescape(Path("waits.html").read_text())
    assert "This release waits" in page and "Waiting: review.mode is manual" in page
    assert f'Released <time datetime="{empty.releases().releases[1].created.isoformat()}' in page
    assert commands_in(page)[:2] == [promote, rollback]
    assert [cfr(*command)[0] for command in commands_in(page)[2:]] == [0, 0]

    assert cfr(*rollback)[0] == 0 and empty.status().challenger == 1
    assert cfr(*promote)[0] == 0 and empty.status().champion == 2

    status, printed = cfr("relabel", "bins", "b0=", "b1=", "--json", *own)
    (forget,) = commands_in(json.loads(printed.splitlines()[0])["error"]["message"])
    assert (status, cfr(*forget)[0]) == (2, 0)
    assert empty.status(release="challenger").domains == []
    assert not Path("cfr-home").exists()


def test_each_agent_of_a_program_advises_for_itself(trained, tmp_path):
    other = Agent(home=shutil.copytree(trained.home, tmp_path / "other"))
    for agent in (trained, other):
        with pytest.raises(InputError) as caught:
            agent.merge("bins", into="one")
        assert commands_in(str(caught.value))[0][-2:] == ["--home", str(agent.home)]


def test_a_command_in_a_users_own_text_is_left_alone(cfr, tmp_path):
    tiny.write_rows(data := tmp_path / "help.jsonl", [{"question": "undo?", "answer": "cfr gc"}])
    printed = cfr("check", data, "--samples", "--json", "--agent", "shop")[1]
    assert '"answer":"cfr gc"' in printed


def test_an_agent_with_no_domain_says_so(cfr, empty):
    own = "--agent", "shop", "--home", empty.home
    for command in ("status", "evaluate"):
        status, printed = cfr(command, *own)
        assert status == 0 and "Release 1 knows no domain" in printed and "MFN" not in printed
    assert cfr("report", "--out", "empty.html", *own)[0] == 0
    page = Path("empty.html").read_text()
    assert "knows no domain" in page and "MFN" not in page
    assert empty._registry.version(1).description.endswith("It knows no domain.")
