"""Promoting, and removing aliases or tags, in MLflow's own pages."""

import shutil

import pytest
from mlflow import MlflowClient

from cfr_ray import Agent, NotFoundError, StorageError
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.serving.follower import Follower
from tests.processes import wait_until

ALIASES = {"champion": 2, "challenger": 3}


def client_of(agent):
    uri = Registry(Home(agent.home), agent.name).tracking_uri
    return MlflowClient(uri, uri)


def stored(agent):
    model = client_of(agent).get_registered_model(agent.name)
    return {alias: int(number) for alias, number in model.aliases.items()}, model.tags


def outcome(agent, number):
    version = client_of(agent).get_model_version(agent.name, str(number))
    tagged = version.tags["review"].partition(":")[0]
    assert version.description.splitlines()[1].startswith(tagged)
    return tagged


def remove(agent, *names):
    client = client_of(agent)
    for name in names:
        if name in ALIASES:
            client.delete_registered_model_alias(agent.name, name)
        else:
            client.delete_registered_model_tag(agent.name, name)
    return Agent(home=agent.home)


@pytest.fixture(scope="module")
def waiting_home(trained, tmp_path_factory):
    agent = Agent(home=shutil.copytree(trained.home, tmp_path_factory.mktemp("waiting") / "home"))
    assert not agent.reroute({"review.mode": "manual"}).promoted
    return agent.home


@pytest.fixture
def waiting(waiting_home, tmp_path):
    """Release 2 is the champion, and release 3 waits."""
    return Agent(home=shutil.copytree(waiting_home, tmp_path / "home"))


def test_reading_an_agent_in_good_order_writes_nothing(waiting):
    waiting.status()  # It follows the home to its new folder.
    before = (waiting.home / "mlflow.db").read_bytes()
    for read in (waiting.status, waiting.releases, waiting.evaluate):
        read()
    assert (waiting.home / "mlflow.db").read_bytes() == before


def test_a_promotion_in_mlflow_is_recorded_by_the_next_command(waiting):
    assert outcome(waiting, 3) == "Waiting"
    client_of(waiting).set_registered_model_alias(waiting.name, "champion", "3")
    assert waiting.status().release == 3
    assert outcome(waiting, 3) == "Promoted"


def test_a_promotion_in_mlflow_is_recorded_while_its_pages_are_open(waiting, monkeypatch):
    from cfr_ray.workflows import ui

    monkeypatch.setattr(ui, "_POLL_SECONDS", 0.05)
    client = client_of(waiting)
    with ui._recording_promotions(Registry(Home(waiting.home), waiting.name)):
        client.set_registered_model_alias(waiting.name, "champion", "3")
        wait_until(lambda: "Promoted" in client.get_model_version("default", "3").tags["review"])


def test_a_release_stops_waiting_when_it_is_replaced_or_discarded(waiting):
    waiting.reroute()
    waiting.rollback()
    assert [outcome(waiting, number) for number in (3, 4)] == ["Not promoted", "Discarded"]
    waiting.promote(4)
    assert outcome(waiting, 4) == "Promoted"


@pytest.mark.parametrize(
    "names",
    [
        ["champion"],
        ["champion", "challenger"],
        ["cfr.artifacts_run"],
        ["champion", "challenger", "cfr.artifacts_run", "cfr.champions", "cfr.challenger"],
    ],
)
def test_what_was_removed_is_put_back_and_gc_keeps_what_it_named(waiting, names):
    run = stored(waiting)[1]["cfr.artifacts_run"]
    agent = remove(waiting, *names)
    assert agent.gc(keep=0).ended == [1]
    aliases, tags = stored(agent)
    assert (aliases, tags["cfr.artifacts_run"]) == (ALIASES, run)
    assert agent.status().problems == agent.status(release=3).problems == []


def test_removed_aliases_do_not_bring_back_a_release_that_was_rolled_back(waiting):
    waiting.rollback()
    waiting.rollback()
    status = remove(waiting, *ALIASES).status()
    assert (status.champion, status.challenger) == (1, 1)
    assert stored(waiting)[0] == {"champion": 1, "challenger": 1}


def test_learning_after_a_removal_keeps_the_earlier_domains(own_agent_of_heads):
    agent = remove(own_agent_of_heads, *ALIASES, "cfr.artifacts_run")
    rows = [{"question": f"colour {n % 2} {n}", "answer": f"c{n % 2}"} for n in range(12)]
    learned = agent.learn({"more": rows})
    assert [domain.name for domain in learned.domains] == ["first", "more"]


@pytest.fixture
def own_agent_of_heads(tmp_path, chat_model):
    agent = Agent(home=tmp_path / "heads")
    rows = [{"question": f"bin {n % 2} {n}", "answer": f"b{n % 2}"} for n in range(12)]
    settings = {"backbone.model": chat_model, "expert.kind": "head", "router.text_embedder": None}
    agent.learn({"first": rows}, config="cpu-text", overrides=settings)
    return agent


def test_a_server_that_may_not_write_goes_on_serving_the_champion(waiting, monkeypatch):
    def refuse(*_):
        raise StorageError("MLflow denied access")

    registry = Registry(Home(waiting.home), waiting.name)
    follower = Follower(registry, "champion", registry.release("champion"))
    agent = remove(waiting, *ALIASES, "cfr.artifacts_run")
    monkeypatch.setattr(Registry, "point", refuse)
    monkeypatch.setattr(Registry, "set_tag", refuse)
    follower.poll()
    assert (follower.expert_set.release, follower.problems) == (2, [])
    assert (agent.status().release, stored(agent)[0]) == (2, {})


def test_another_model_in_mlflow_is_not_taken_for_an_agent(waiting):
    client_of(waiting).create_registered_model("other")
    with pytest.raises(NotFoundError, match="not an agent"):
        Agent("other", waiting.home).status()
    assert client_of(waiting).get_registered_model("other").tags == {}
