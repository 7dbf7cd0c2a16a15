from contextlib import nullcontext

import pytest

from cfr_ray import Agent, SettingsError
from tests import talk
from tests.serving.local import serving
from tests.tiny import write_config


@pytest.fixture
def served_with(monkeypatch):
    """The settings with which each `serve` would start Ray Serve."""
    calls = []
    monkeypatch.setattr(
        "cfr_ray.serving.server.running", lambda *given: nullcontext(calls.append(given[3]))
    )
    return calls


def test_an_empty_agent_refuses_everything_and_then_serves_what_it_learns(
    tmp_path, chat_model, served_with
):
    agent = Agent(home=tmp_path / "home")
    values = {"review.mode": "manual", "serve.max_requests": 7}
    agent.serve(learn=True, config=write_config(tmp_path, chat_model, values))
    assert served_with[0]["serve.max_requests"] == 7 and served_with[0]["serve.learn"]
    assert agent.status().domains == []
    question = talk.chat("I lost my debit card")
    with serving(agent, poll_seconds=3600) as server:
        reply = server.openai.chat.completions.create(model="auto", messages=question)
        assert reply.cfr["via"] == "fallback"
        learned = agent.learn({"bank": talk.rows("bank")})
        assert not learned.promoted
        agent.promote(learned.release)
        server.replica._follower.poll()
        reply = server.openai.chat.completions.create(model="auto", messages=question)
        assert reply.choices[0].message.content == "lost_card"


def test_a_restart_keeps_the_agent_and_tells_of_a_config_that_differs(
    tmp_path, chat_model, llava, served_with, caplog
):
    agent = Agent(home=tmp_path / "home")
    for _ in range(2):
        agent.serve(config=write_config(tmp_path, chat_model))
    assert len(agent.releases().releases) == 1 and not caplog.messages
    agent.serve(config=write_config(tmp_path, chat_model, {"expert.rank": 2}))
    assert "keeps its own expert.rank" in caplog.text
    with pytest.raises(SettingsError, match="keeps the models that it began with"):
        agent.serve(config=write_config(tmp_path, llava))
