"""What `gc` and a purge delete, keep and list, also on a full disk."""

import errno
import pickle
import re
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy

from cfr_ray import Agent, NotFoundError
from cfr_ray.cli.main import run
from cfr_ray.errors import EndedError
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.registry.tracking import loss_curve, release_runs
from tests import tiny

QUICK = tiny.TRAINING | {"train.max_steps": 2, "review.margin": 100, "train.deepspeed": False}


def registry_of(agent):
    return Registry(Home(agent.home), agent.name)


def files_in(folder):
    return {file for file in folder.rglob("*") if file.is_file()}


def curves(agent):
    registry = registry_of(agent)
    return {d.name: loss_curve(registry, d.expert) for d in registry.head().manifest.domains}


def listed(agent, name):
    return "\n".join(agent.forget(name, purge=True).purge.not_reached)


def test_an_ended_release_says_whether_it_held_a_domain_that_was_purged_later(agent):
    def purged(number):
        with pytest.raises(EndedError) as caught:
            agent.status(release=number)
        return pickle.loads(pickle.dumps(caught.value)).purged

    agent.forget("colour")
    assert agent.gc(keep=1).ended == [1, 2] and not purged(2)
    agent.forget("colour", purge=True)
    assert purged(2) and not purged(1)
    with pytest.raises(NotFoundError, match="has a domain 'color'"):
        agent.forget("color", purge=True)


def test_a_purge_after_a_plain_forget_leaves_none_of_the_domains_settings(agent, domains):
    own = {"domains.mixed.data.description": "a secret project"}
    agent.promote(agent.learn(domains["mixed"], overrides=QUICK | own).release)
    agent.forget("mixed")
    agent.forget("mixed", purge=True)
    assert not [file for file in files_in(agent.home) if b"a secret project" in file.read_bytes()]


def test_gc_keeps_the_runs_that_made_a_live_expert_and_gives_no_number_out_twice(agent, domains):
    def runs():
        return [run.info.run_name for run in release_runs(registry_of(agent))]

    before = curves(agent)
    agent.reroute()
    agent.reroute()
    agent.gc(keep=1)
    assert curves(agent) == before and len(before["bins"]) == 48
    assert runs() == ["reroute", "learn colour", "learn bins"]
    assert not [tag for tag in registry_of(agent).version(2).tags if not tag.startswith("cfr.")]

    agent.learn(f"colour={domains['mixed']}", extend=True, overrides=QUICK)
    agent.promote(agent.merge("bins", "colour", into="both").release)
    agent.gc(keep=1)
    assert runs() == ["merge bins, colour into both", "extend colour", "learn colour", "learn bins"]
    agent.promote(agent.learn(f"both={domains['colour']}", replace=True, overrides=QUICK).release)
    agent.reroute()
    agent.rollback()
    assert 8 in agent.gc(keep=0).ended and runs() == ["replace both"]
    assert agent.reroute().release == 9


@pytest.mark.parametrize("collected", [False, True])
def test_a_purge_keeps_the_other_loss_curves_without_the_domains_scores(agent, collected):
    before = curves(agent)["colour"]
    if collected:
        agent.reroute()
        agent.gc(keep=1)
    assert "may have started" not in listed(agent, "bins")
    assert curves(agent) == {"colour": before}
    with closing(sqlite3.connect(agent.home / "mlflow.db")) as database:
        dump = "\n".join(database.iterdump())
    assert "bins" not in dump.replace("forget bins", "").replace("bins was purged", "")


@pytest.mark.parametrize("collected", [False, True])
def test_a_purge_lists_the_experts_that_may_have_started_from_it(agent, domains, collected):
    agent.promote(
        agent.learn(domains["mixed"], overrides=QUICK | {"train.start": "nearest"}).release
    )
    if collected:
        agent.reroute()
        agent.gc(keep=1)
    assert "The experts of mixed, which may have started" in listed(agent, "colour")


def test_a_purge_lists_the_lear_experts_that_came_after_it(tmp_path, monkeypatch):

    shutil.unpack_archive(
        Path(__file__).parents[1] / "stored/format-1.tar.xz", tmp_path, filter="data"
    )
    monkeypatch.setenv("CFR_BACKBONE_FOLDER", str(tmp_path / "vit"))
    agent = Agent("lear", tmp_path / "home")
    first = agent.status().domains[0].name
    later = tiny.write_domain(tmp_path / "later", "what colour", ["red", "green", "blue"])
    agent.learn(later, overrides={"train.max_steps": 1, "train.deepspeed": False})
    assert re.search("The experts of .*later.* may have started", listed(agent, first))


def test_a_purge_names_the_domain_in_every_agent_of_an_upgrade_with_a_command_that_works(agent):
    agent.upgrade(to="second", overrides=QUICK, without="bins")
    second, third = Agent("second", agent.home), Agent("third", agent.home)
    second.upgrade(to="third", overrides=QUICK, release="challenger")
    assert "in agent" not in listed(agent, "bins")
    commands = re.findall("run: cfr (.*)", listed(third, "colour"))
    assert [shlex.split(command)[4] for command in commands] == ["default", "second"]
    assert re.findall("in agent (\\w+)", listed(agent, "colour")) == ["second"]
    assert run(shlex.split(commands[1])) == 0
    assert second.status(release="challenger").domains == []


@pytest.mark.parametrize("name", ["default", "unreleased"])
def test_a_purge_deletes_what_a_failed_learn_left(
    agent, llava, domains, tmp_path, monkeypatch, name
):
    agent.gc(keep=2)
    before, failing = files_in(agent.home / "artifacts"), Agent(name, agent.home)
    settings = QUICK | {"cache.dir": str(tmp_path / "elsewhere"), "backbone.model": llava}
    with monkeypatch.context() as patch:
        patch.setattr(Registry, "publish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            failing.learn(domains["mixed"], overrides=tiny.LASTING | settings)
    assert files_in(tmp_path / "elsewhere") and files_in(agent.home / "artifacts") > before
    assert run(["forget", "mixed", "--purge", "--agent", name, "--home", str(agent.home)]) == 0
    assert not files_in(tmp_path / "elsewhere") and files_in(agent.home / "artifacts") == before
    assert b"mixed" not in (agent.home / "mlflow.db").read_bytes()


@pytest.fixture
def fill_the_disk(agent, monkeypatch):
    """Once called, files and SQLite's rows cannot be written until an artifact has been deleted."""

    def is_full():
        return bool(present) and all(file.exists() for file in present)

    def write_bytes(file, data):
        if is_full():
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(file, data)

    def execute(cursor, statement, *_):
        if is_full() and statement.startswith(("INSERT", "UPDATE", "DELETE")):
            raise sqlite3.OperationalError("database or disk is full")

    present, real = set(), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    dialect = sqlalchemy.engine.default.DefaultDialect
    do_execute = dialect.do_execute
    monkeypatch.setattr(dialect, "do_execute", lambda s, *a: execute(*a) or do_execute(s, *a))
    return lambda: present.update(files_in(agent.home / "artifacts"))


def test_a_full_disk_is_named_in_one_line_whose_gc_frees_space(agent, fill_the_disk, capfd):
    agent.forget("colour")
    fill_the_disk()
    capfd.readouterr()
    for command in (["rollback"], ["promote", "1"], ["reroute"], ["forget", "colour", "--purge"]):
        assert run([*command, "--home", str(agent.home)]) == 1
        error = capfd.readouterr().err
        assert f"Error: The disk that holds {agent.home} is full." in error
        assert "SQL" not in error and "Traceback" not in error and error.count("\n") <= 2
    assert run(shlex.split(error.partition("run: cfr ")[2])) == 0
    assert [release.ended is None for release in agent.releases().releases] == [False, False, True]
    assert agent.status().problems == [] and agent.reroute().promoted
