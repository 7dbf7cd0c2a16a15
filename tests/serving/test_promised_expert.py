"""A task's evidence counts only for the expert that it was gathered on, with more rows."""

import shutil

import pytest

from benchmarks.stand_in_teacher import StandInTeacher
from cfr_ray import Agent
from cfr_ray.inference.lineage import Lineage
from cfr_ray.serving import dispatcher
from cfr_ray.serving.takeover import domains
from cfr_ray.serving.takeover.tasks import Task
from cfr_ray.teacher.promise import Guess, Promise
from tests import talk, tiny
from tests.processes import wait_until
from tests.serving.local import serving

QUESTION = "what is my balance"
MORE = [{"question": "how much is left on the account", "answer": "balance"}]


@pytest.fixture
def agent(embedded, tmp_path, monkeypatch):
    monkeypatch.setattr(domains, "_FRESH_SECONDS", -1)
    monkeypatch.setattr(dispatcher, "_RECENT_STATE_SECONDS", 120)
    agent = Agent(home=shutil.copytree(embedded.home, tmp_path / "home"))
    agent.forget("colour", purge=True)  # Without a LoRA, nothing below loads the backbone.
    return agent


def answered_by(server, agent):
    release = agent.status().champion
    wait_until(lambda: server.http.get("/health").json()["release"] == release)
    body = {"model": "bank", "messages": tiny.user(QUESTION)}
    return server.http.post("/v1/chat/completions", json=body).json()["cfr"]["via"]


def earn_a_limit(server):
    promise = server.takeover.tasks.get("bank").promise
    for number in range(300):
        promise.observe(Guess(0.01, "balance", 0, str(number), 0), True, "balance")


def test_an_extended_expert_keeps_the_limit_and_any_other_must_earn_it(agent):
    settings = {"teacher.audit": 0}
    with (
        StandInTeacher({QUESTION: "balance"}) as teacher,
        serving(agent, teacher=teacher.url, settings=settings, poll_seconds=0.1) as server,
    ):
        assert answered_by(server, agent) == "teacher"
        earn_a_limit(server)
        agent.promote(agent.learn({"bank": MORE}, extend=True).release)
        assert answered_by(server, agent) == "head"

        agent.rollback()
        assert answered_by(server, agent) == "teacher"
        earn_a_limit(server)
        assert answered_by(server, agent) == "head"

        agent.promote(agent.learn({"bank": talk.rows("bank")[1:]}, replace=True).release)
        assert answered_by(server, agent) == "teacher"
        earn_a_limit(server)

        agent.forget("bank", purge=True)
        assert answered_by(server, agent) == "teacher"
        assert server.takeover.tasks.get("bank").promise.figures().checks == 0


def test_a_canary_or_a_lagging_replica_with_another_expert_is_not_covered():
    task = Task("bank", Promise(0.95, 0.05), False, lineage=Lineage("a", 2))
    experts = [Lineage("a", 1), Lineage("a", 2), Lineage("a", 3), Lineage("b", 3)]
    assert [*map(task.is_about, experts)] == [False, True, True, False]
