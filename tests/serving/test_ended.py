"""A server whose release `gc` or a purge has ended."""

import shutil

import pytest

from cfr_ray import Agent
from cfr_ray.errors import StorageError
from cfr_ray.registry.home import Home
from cfr_ray.registry.releases import open_reader
from cfr_ray.serving.application import first_release
from cfr_ray.serving.follower import Follower
from tests.processes import wait_until
from tests.serving.local import serving
from tests.serving.test_clients import PIN

PURGED = "release 2 has ended: a domain that it held was purged"
DELETED = "release 2 has ended: gc deleted it"


@pytest.fixture
def agent(embedded, tmp_path):
    return Agent(home=shutil.copytree(embedded.home, tmp_path / "home"))


def test_a_pinned_server_outlasts_gc_and_stops_answering_at_a_purge(agent):
    def health():
        body = server.http.get("/health").json()
        return body["status"], body["problems"]

    def ask():
        return server.http.post("/v1/chat/completions", json={"messages": PIN})

    first = first_release(Home(agent.home), agent.name, "2", {})
    with serving(agent, reference="2", poll_seconds=0.1) as server:
        agent.reroute()
        agent.gc(1)
        wait_until(lambda: health() == ("degraded", [DELETED]), 20)
        assert ask().json()["cfr"]["release"] == 2
        agent.forget("bank", purge=True)
        wait_until(lambda: health() == ("unavailable", [PURGED]), 20)
        for response in (ask(), server.http.get("/v1/models"), server.http.get("/health")):
            assert (response.status_code, PURGED in response.text) == (503, True)
        assert server.http.get("/metrics").status_code == 200
    with serving(agent, reference="2", first=first) as server:
        assert (health(), ask().status_code) == (("unavailable", [PURGED]), 503)


def test_a_replica_that_restarts_after_gc_names_the_cause(agent):
    registry = open_reader(Home(agent.home), agent.name)
    first = registry.release(2)
    agent.reroute()
    agent.gc(1)
    follower = Follower(registry, "2", first)
    assert (follower.expert_set, follower.problems) == (None, [DELETED])


def test_a_purged_champion_and_canary_go_even_if_the_next_release_cannot_be_loaded(agent):
    def adopt(release, expert_set):
        if release.number in refused:
            raise StorageError("It cannot be loaded.")
        return expert_set

    home, refused = Home(agent.home), {4}
    first = first_release(home, agent.name, "champion", {"serve.canary": 0.5})
    agent.reroute({"review.mode": "manual"})
    follower = Follower(open_reader(home, agent.name), "champion", first, adopt)
    assert (follower.expert_set.release, follower.canary.release) == (2, 3)
    agent.forget("bank", purge=True)
    follower.poll()
    restarted = Follower(open_reader(home, agent.name), "champion", first, adopt)
    for each in (follower, restarted):
        assert (each.expert_set, each.canary) == (None, None)
        assert each.problems == ["cannot load release 4", PURGED]
    refused.clear()
    follower.poll()
    assert (follower.expert_set.release, follower.problems) == (4, [])
