import errno
import json
import re
import shlex
import shutil
import sqlite3
from pathlib import Path

import httpx2 as httpx
import mlflow
import pytest

from cfr_ray import Agent, InputError, NotFoundError, Settings, StorageError
from cfr_ray.cli.main import run
from cfr_ray.registry import history
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Manifest
from cfr_ray.registry.review import review
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.cache import Cache
from cfr_ray.workflows.learn import new_rows, release
from tests import tiny
from tests.processes import python


def everything_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_forgetting_a_domain_equals_never_learning_it_and_spares_the_original(agent, trained):
    original = everything_in(trained.home)
    forgotten = agent.forget("colour")
    assert forgotten.router_sha256 == agent.status(release=1).router_sha256
    assert (forgotten.champion, forgotten.evaluation.matrix) == (3, [[100], [100]])
    assert everything_in(trained.home) == original
    assert str(trained.home).encode().replace(b" ", b"%20") + b"/" not in b"".join(
        row[0].encode()
        for row in sqlite3.connect(agent.home / "mlflow.db").execute(
            "SELECT artifact_uri FROM runs"
        )
    )
    with pytest.raises(NotFoundError, match="no domain 'colour'"):
        agent.forget("colour")


def test_purge_deletes_a_domain_everywhere_and_can_be_finished_after_a_crash(agent, monkeypatch):
    expert = agent.status().domains[1].expert_sha256
    with monkeypatch.context() as patch:
        patch.setattr("cfr_ray.workflows.purge.steps.sweep", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            agent.forget("colour", purge=True)
    assert [domain.name for domain in agent.status().domains] == ["bins"]
    assert agent.forget("colour", purge=True).release == 3
    assert [release.ended for release in agent.releases().releases] == [
        None,
        "colour was purged.",
        None,
    ]
    with pytest.raises(NotFoundError, match="has ended"):
        agent.promote(2)
    stored = b"".join(everything_in(agent.home).values())
    for trace in (expert, "accuracy.colour", "accuracy/colour", "learn colour", '"green"'):
        assert trace.encode() not in stored
    assert not list(agent.home.rglob(expert))
    assert agent.ask("which bin is this", tiny.png()).answer == "yes"


def test_rollback_goes_back_one_release_and_gc_deletes_what_is_left_over(agent):
    expert = agent.status().domains[1].expert_sha256
    status = agent.rollback()
    assert (status.champion, status.challenger) == (1, 1)
    with pytest.raises(InputError, match="none before it"):
        agent.rollback()
    assert agent.gc(keep=1).ended == [] and list(agent.home.rglob(expert))
    assert agent.gc(keep=0).ended == [2] and not list(agent.home.rglob(expert))
    assert agent.ask("which bin is this", tiny.png()).answer == "yes"


def test_manual_review_waits_until_the_alias_moves_in_mlflow(agent):
    released = agent.reroute({"review.mode": "manual"})
    assert (released.promoted, released.champion, released.challenger) == (False, 2, 3)
    uri = f"sqlite:///{agent.home}/mlflow.db"
    mlflow.MlflowClient(uri, uri).set_registered_model_alias("default", "champion", "3")
    assert agent.status().release == 3


def test_a_full_disk_leaves_the_champion_whole(agent, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = agent.status()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.raises(OSError, match="No space"):
            agent.reroute({"router.kind": "ridge"})
    assert agent.status() == before
    assert not list(agent.home.rglob("draft-*"))


def test_a_damaged_artifact_is_named(agent):
    (folder,) = agent.home.rglob(agent.status().domains[0].expert_sha256)
    with (folder / "adapter_model.safetensors").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(StorageError, match=f"the expert bins are damaged: artifact {folder.name}"):
        agent.ask("which bin is this", tiny.png())


def damage(agent, domain, how):
    (folder,) = agent.home.rglob(agent.status().domains[domain].expert_sha256)
    shutil.rmtree(folder) if how == "missing" else (
        folder / "adapter_model.safetensors"
    ).write_text("x")


@pytest.mark.parametrize("how", ["missing", "changed"])
def test_a_release_with_a_damaged_expert_is_neither_promoted_nor_served(agent, how):
    assert agent.reroute().champion == 3 and agent.status().problems == []
    damage(agent, 1, how)
    (problem,) = agent.status().problems
    assert "the expert colour" in problem
    for refused in (lambda: agent.promote(2), agent.rollback, agent.serve().__enter__):
        with pytest.raises(StorageError, match=re.escape(problem)):
            refused()
    released = agent.reroute()
    assert (released.champion, released.challenger) == (3, 4) and "expert colour" in released.reason


@pytest.mark.parametrize("way", range(3))
def test_each_way_out_of_damage_works_as_it_is_given(agent, way):
    damage(agent, 1, "changed")
    commands = re.findall(r"\(cfr (.*?)\)", agent.status().problems[0])
    assert [command.split()[0] for command in commands] == ["rollback", "learn", "forget"]
    same = [f"--set={key}={value}" for key, value in tiny.TRAINING.items() if way == 1]
    assert run([*shlex.split(commands[way]), *same, "--home", str(agent.home)]) == 0
    status = agent.status()
    assert status.problems == [] and len(status.domains) == (2 if way == 1 else 1)


def test_releases_says_what_became_of_one_that_waited(agent):
    def reviews():
        return [release.review.partition(":")[0] for release in agent.releases().releases[2:]]

    agent.reroute({"review.mode": "manual"})
    assert reviews() == ["Waiting"]
    agent.rollback()
    for _ in range(2):
        agent.reroute({"review.mode": "manual"})
    agent.promote(5)
    assert reviews() == ["Discarded", "Not promoted", "Promoted"]
    uri = f"sqlite:///{agent.home}/mlflow.db"
    assert (
        "Waiting" not in mlflow.MlflowClient(uri, uri).get_model_version("default", "3").description
    )


def test_a_release_in_a_newer_format_is_refused():
    with pytest.raises(StorageError, match=r"format 5.*Upgrade"):
        Manifest.load({"manifest.json": json.dumps({"format": 5}).encode()})


def test_a_home_from_an_older_mlflow_is_backed_up_and_migrated(agent):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    command.downgrade(_get_alembic_config(f"sqlite:///{agent.home}/mlflow.db"), "-1")
    assert agent.status().release == 2
    assert len(list(agent.home.glob("mlflow.db.backup-*"))) == 1


def test_a_dead_runs_cache_is_cleared_and_a_live_runs_is_not(tmp_path):
    cache = Cache(Home(tmp_path), "default", Settings())
    dead = tmp_path / "cache/rows/dead"
    with cache.scratch() as live:
        (live / "rows").write(b"data")
        dead.mkdir()
        cache.clear_dead_runs()
        assert (live / "rows").is_file() and not dead.exists()
    assert not live.is_folder()


def test_an_export_answers_when_moved_and_opens_without_mlflow(exported, tmp_path):
    moved = shutil.copytree(exported, tmp_path / "moved")
    assert Agent(home=moved).ask("what colour", tiny.png("green")).answer == "green"
    code = f"import sys, cfr_ray; cfr_ray.Agent(home={str(moved)!r}).status()"
    assert python(f"{code}; print('mlflow' in sys.modules)").stdout.strip() == "False"
    with pytest.raises(InputError, match="is an export"):
        Agent(home=moved).forget("bins")


def test_the_champion_predicts_as_an_mlflow_model(agent, monkeypatch):
    agent.status()  # Opening a copy points it at its own artifacts.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{agent.home}/mlflow.db")
    model = mlflow.pyfunc.load_model("models:/default@champion")
    answers = model.predict([{"question": "what colour", "image": tiny.png("blue")}])
    assert answers[["answer", "expert", "release"]].values.tolist() == [["blue", "colour", 2]]


@pytest.mark.parametrize("step", ["publish", "point"])
def test_a_crash_before_an_alias_moves_leaves_the_champion_whole(agent, monkeypatch, step):
    before = agent.status()
    with monkeypatch.context() as patch:
        patch.setattr(Registry, step, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            agent.forget("colour")
    assert agent.status() == before
    assert agent.forget("colour").promoted


@pytest.mark.parametrize(
    ("owner", "moment"),
    [(new_rows, "reduce_moments"), (release, "commit"), (Registry, "publish")],
)
def test_a_learn_does_not_undo_a_rollback_that_overlaps_it(
    agent, exported, domains, monkeypatch, owner, moment
):
    step = getattr(owner, moment)

    def meanwhile(*arguments, **options):
        monkeypatch.setattr(owner, moment, step)
        history.rollback(Registry(Home(agent.home), "default"))  # Another machine has no lock.
        return step(*arguments, **options)

    monkeypatch.setattr(owner, moment, meanwhile)
    data = f"again={domains['colour'] / 'train.jsonl'}"
    released = agent.learn(data, adapter=exported / "experts/colour")
    assert [domain.name for domain in released.domains] == ["bins", "again"]


def test_a_domain_that_can_no_longer_be_scored_fails_the_review(trained):
    champion = Registry(Home(trained.home), "default").release("champion")
    bins, colour = champion.manifest.domains
    lost = bins.model_copy(update={"score": bins.score.model_copy(update={"accuracy": None})})
    verdict = review(champion.manifest.model_copy(update={"domains": (lost, colour)}), champion)
    assert not verdict.promoted and "bins can no longer be scored" in verdict.reason


def test_mlflows_pages_open_on_the_home(agent):
    with agent.ui(port=0) as url:
        api = url.replace("#/models/default", "api/2.0/mlflow/registered-models/get?name=default")
        aliases = httpx.get(api).json()["registered_model"]["aliases"]
    assert {"alias": "champion", "version": "2"} in aliases
