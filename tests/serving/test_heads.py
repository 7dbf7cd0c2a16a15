"""What the server says of labels: alternatives, `/v1/classify` and `min_confidence`."""

import math

import pytest

from cfr_ray import Agent
from tests import talk, tiny
from tests.serving.conftest import SORRY
from tests.serving.local import serving

QUESTION = "I lost the PIN of my card"


def chat(api, messages, **options):
    return api.openai.chat.completions.create(model="auto", messages=messages, **options)


def test_a_heads_alternatives_are_the_same_in_the_reply_its_logprobs_and_classify(api):
    reply = chat(api, talk.chat(QUESTION), logprobs=True, top_logprobs=3)
    alternatives = reply.cfr["alternatives"]
    top = reply.choices[0].logprobs.content[0].top_logprobs
    assert [each.token for each in top] == [each["label"] for each in alternatives[:3]]
    assert math.exp(top[1].logprob) == pytest.approx(alternatives[1]["probability"])
    labels = api.http.post("/v1/classify", json={"text": QUESTION, "top_k": 2}).json()["labels"]
    assert labels == alternatives[:2]


def test_classify_gives_a_closed_sets_label_and_none_for_a_stranger(api):
    body = {"text": "what colour", "image": tiny.data_uri(tiny.png("green"))}
    assert api.http.post("/v1/classify", json=body).json()["labels"][0]["label"] == "green"
    reply = api.http.post("/v1/classify", json={"text": "who won the world cup"}).json()
    assert (reply["labels"], reply["cfr"]["expert"]) == ([], None)


@pytest.mark.parametrize("messages", [talk.chat(QUESTION), tiny.user("what colour", tiny.png())])
def test_an_answer_under_a_requests_min_confidence_is_never_streamed(api, messages):
    assert chat(api, messages).choices[0].message.content != SORRY
    chunks = list(chat(api, messages, stream=True, extra_body={"min_confidence": 1}))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == SORRY
    assert (chunks[-1].cfr["expert"], chunks[-1].cfr["via"]) == (None, "fallback")


def test_an_export_of_heads_answers_and_serves_with_no_backbone(embedded, tmp_path, monkeypatch):
    embedded.export(tmp_path / "heads", release=1)
    monkeypatch.setenv("CFR_BACKBONE_FOLDER", str(tmp_path / "nothing"))
    agent = Agent(home=tmp_path / "heads")
    assert agent.ask("I forgot my PIN").answer == "pin"
    assert agent.predict([{"question": "I forgot my PIN"}])[0]["answer"] == "pin"
    with serving(Agent(home=tmp_path / "heads")) as api:
        assert chat(api, talk.chat("I forgot my PIN")).choices[0].message.content == "pin"
        long = api.http.post("/v1/classify", json={"text": "my PIN " * 10_000})
        assert long.status_code == 400 and "too long" in long.text


def test_a_server_of_heads_loads_the_backbone_once_a_request_needs_it(embedded):
    with serving(embedded, reference="1") as api:
        assert "runner" not in vars(api.replica._engine.engine)
        reply = api.openai.chat.completions.create(model="base", messages=talk.chat("say"))
        assert reply.cfr["via"] == "base" and reply.usage.completion_tokens
