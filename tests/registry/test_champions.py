"""Rolling back, and moving the aliases when a command is killed halfway."""

import itertools
import shutil
import sqlite3
from contextlib import closing

import pytest

from cfr_ray import Agent, InputError
from cfr_ray.registry.home import Home
from cfr_ray.registry.recovery import CHALLENGER_TAG, CHAMPIONS_TAG
from cfr_ray.registry.store import Registry
from tests import tiny


def registry_of(agent):
    return Registry(Home(agent.home), agent.name)


def aliases(agent):
    found = registry_of(agent).aliases()
    return found.get("champion"), found["challenger"]


def as_stored_earlier(agent, **numbers):
    """Make the agent one that has no list of its champions, and has these aliases."""
    for alias, number in numbers.items():
        registry_of(agent).point(alias, number)
    with closing(sqlite3.connect(agent.home / "mlflow.db")) as database, database:
        for tag in (CHAMPIONS_TAG, CHALLENGER_TAG):
            database.execute("DELETE FROM registered_model_tags WHERE key = ?", (tag,))


@pytest.fixture(scope="module")
def waited_home(trained, tmp_path_factory):
    agent = Agent(home=shutil.copytree(trained.home, tmp_path_factory.mktemp("waited") / "home"))
    assert not agent.reroute({"review.mode": "manual"}).promoted
    assert agent.reroute({"review.mode": "auto"}).champion == 4
    return agent.home


@pytest.fixture
def waited(waited_home, tmp_path):
    """Releases 1, 2 and 4 were champion in turn. Release 3 only waited."""
    return Agent(home=shutil.copytree(waited_home, tmp_path / "home"))


@pytest.mark.parametrize("earlier", [False, True])
def test_each_rollback_serves_the_champion_before_and_never_one_that_only_waited(waited, earlier):
    if earlier:
        as_stored_earlier(waited)
    assert [waited.rollback().champion for _ in range(2)] == [2, 1]
    with pytest.raises(InputError, match="none before it"):
        waited.rollback()


@pytest.mark.parametrize("earlier", [False, True])
def test_a_release_that_was_rolled_back_is_not_gone_back_to(waited, earlier):
    waited.rollback()
    assert waited.reroute().champion == 5
    if earlier:
        as_stored_earlier(waited)
    assert [waited.rollback().champion for _ in range(2)] == [2, 1]


@pytest.mark.parametrize("in_mlflow", [False, True])
def test_rollback_follows_promotions(waited, in_mlflow):
    def promote(number):
        registry_of(waited).point("champion", number) if in_mlflow else waited.promote(number)

    promote(3)
    assert waited.reroute().champion == 5
    assert [waited.rollback().champion for _ in range(2)] == [3, 4]
    promote(5)
    assert aliases(waited) == (5, 5)
    assert waited.rollback().champion == 4
    promote(1)
    assert aliases(waited) == (1, 4)
    assert [waited.rollback().champion for _ in range(2)] == [1, 2]  # The first discards 4.


def test_rollback_says_that_the_previous_champion_has_ended(waited):
    assert waited.gc(keep=2).ended == [1, 2]
    with pytest.raises(InputError, match=r"previous champion\. Release 2 has ended"):
        waited.rollback()
    assert aliases(waited) == (4, 4)


@pytest.mark.parametrize(
    ("command", "done"),
    [
        (lambda agent: agent.forget("colour"), ["bins"]),
        (lambda agent: agent.forget("colour", purge=True), ["bins"]),
        (Agent.rollback, ["bins"]),
    ],
)
def test_a_kill_at_any_write_of_an_alias_leaves_the_move_undone_or_whole(
    trained, tmp_path, monkeypatch, command, done
):
    def kill_before(fatal):
        writes = itertools.count()
        for name in ("point", "set_tag"):
            real = getattr(Registry, name)

            def write(*arguments, real=real):
                if next(writes) == fatal:
                    raise KeyboardInterrupt
                real(*arguments)

            monkeypatch.setattr(Registry, name, write)

    for fatal in itertools.count():
        agent = Agent(home=shutil.copytree(trained.home, tmp_path / str(fatal)))
        kill_before(fatal)
        try:
            command(agent)
            break
        except KeyboardInterrupt:
            pass
        finally:
            monkeypatch.undo()
        champion, challenger = aliases(agent)
        assert champion == challenger
        if champion == 2:
            command(agent)
        assert [domain.name for domain in agent.status().domains] == done
    assert fatal >= 3


def test_a_first_release_that_a_kill_left_without_a_champion_is_served(agent):
    as_stored_earlier(agent, champion=None, challenger=1)
    assert agent.status().release == 1
    agent.gc(keep=5)
    assert registry_of(agent).stored_aliases() == {"champion": 1, "challenger": 1}


def test_a_first_release_that_waits_is_not_served(waited):
    as_stored_earlier(waited, champion=None, challenger=3)
    assert aliases(waited) == (None, 3)


def test_a_rerun_finishes_what_a_kill_left_as_the_challenger_but_not_what_a_user_left(agent):
    def merge():
        return agent.merge("bins", "colour", into="both", overrides={"review.margin": 100})

    assert merge().champion == 3
    as_stored_earlier(agent, champion=2)
    assert merge().promoted and aliases(agent) == (3, 3)
    agent.promote(2)
    with pytest.raises(InputError, match="merged into both"):
        merge()
    assert aliases(agent) == (2, 3)


def test_a_rerun_finishes_an_upgrade_that_a_kill_left_without_a_champion(agent):
    arguments = {"to": "new", "overrides": tiny.TRAINING, "without": "bins"}
    agent.upgrade(**arguments)
    as_stored_earlier(new := Agent("new", agent.home), champion=None)
    assert agent.upgrade(**arguments).promoted
    assert registry_of(new).stored_aliases() == {"champion": 1, "challenger": 1}


def test_the_review_settings_of_one_release_do_not_reach_the_next(agent):
    agent.reroute({"review.margin": 77})
    registry = registry_of(agent)
    assert registry.head().manifest.settings.review.margin == 77
    for command in (agent.reroute, lambda: agent.forget("colour")):
        command()
        manifest = registry.head().manifest
        assert manifest.settings.review.margin == manifest.defaults.review.margin != 77
        agent.rollback()
