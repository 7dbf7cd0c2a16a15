"""The router here, and generation on a stand-in for vLLM."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import openai
import pytest
from PIL import Image

from cfr_ray import Agent, InputError, Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.data.weights import Weights
from cfr_ray.heads.calibration import Calibration
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.runner import Generation, Sampling
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.models.prompts.tool_calls import CallFormat
from cfr_ray.registry.home import Home
from cfr_ray.serving.upstream import forwarder
from cfr_ray.serving.upstream.reply_stream import ReplyStream
from cfr_ray.serving.upstream.request_body import body_of
from cfr_ray.serving.upstream.scoring import Scoring
from tests import tiny, tool_templates
from tests.processes import wait_until
from tests.serving.local import serving
from tests.serving.test_clients import BASE, COLOUR, PIN, SEND, WAIT, Parcel, chat, content
from tests.tiny import user
from tests.vllm_stand_in import CHAT_FIELDS, FAULTED, FULL_BACKLOG, FULL_QUEUE, VllmStandIn

KEY = "the-upstream-key"


@pytest.fixture(scope="module")
def vllm(embedded, tmp_path_factory):
    """Started by the command that an export prints."""
    exported = embedded.export(tmp_path_factory.mktemp("export"), target="vllm")
    with (
        VllmStandIn.from_command(exported.vllm.upstream_command) as running,
        pytest.MonkeyPatch.context() as patch,
    ):
        running.key = KEY
        patch.setenv("CFR_UPSTREAM_KEY", KEY)
        yield running


@pytest.fixture(scope="module")
def agent(embedded, tmp_path_factory):
    return Agent(home=shutil.copytree(embedded.home, tmp_path_factory.mktemp("front") / "home"))


@pytest.fixture(scope="module")
def front(agent, vllm):
    log = str(agent.home.parent / "log")
    with serving(agent, upstream=vllm.url, poll_seconds=0.2, log=log) as running:
        yield running
        assert "runner" not in vars(running.replica._engine.engine)
    assert vllm.adapters == {}


def generated(vllm):
    return [each for each in vllm.requests if each.path.endswith("completions")]


def test_heads_answer_here_and_loras_there_under_their_checksum(front, vllm, agent):
    before = len(generated(vllm))
    assert content(chat(front, model="auto", messages=PIN)) == "pin"
    assert len(generated(vllm)) == before
    chunks = front.openai.chat.completions.create(model="auto", messages=COLOUR, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "green"
    sent = generated(vllm)[-1]
    assert agent.status().domains[1].expert_sha256 in sent.body["model"]
    assert sent.headers["authorization"] == f"Bearer {KEY}" and "caller" not in str(sent)


def test_an_answer_from_upstream_is_logged_and_takes_feedback(front, agent):
    *_, last = front.openai.chat.completions.create(model="auto", messages=COLOUR, stream=True)
    front.http.post("/v1/feedback", json={"id": last.id, "good": False}).raise_for_status()
    first = agent.inbox(agent.home.parent / "log").doubtful[0]
    assert (first.id, first.answer, first.reason) == (last.id, "green", "marked wrong")


def test_answers_equal_those_of_our_own_engine(front, api):
    Image.new("LA", (16, 16), (0, 90)).save(translucent := io.BytesIO(), "TIFF")
    turns = [{"role": "system", "content": "say"}, *COLOUR, {"role": "assistant", "content": "no"}]
    for fields in [
        {"messages": turns + user("which bin", translucent.getvalue())},
        {"max_tokens": 20, "repetition_penalty": 0.7, "logit_bias": {"70": 2}, "tools": [WAIT]},
        {"model": "colour", "messages": user("say", tiny.png("blue"))},
        {"messages": user("say " * 495), "max_tokens": 4096, "n": 2},
    ]:
        there, here = (chat(server, **fields) for server in (front, api))
        assert content(there) == content(here)
        assert there["usage"]["prompt_tokens"] == here["usage"]["prompt_tokens"]
    asked = {"model": "base", "prompt": "say the word", "logprobs": 2}
    there, here = (server.openai.completions.create(**asked).choices[0] for server in (front, api))
    assert there.text == here.text
    assert there.logprobs.token_logprobs == pytest.approx(here.logprobs.token_logprobs, abs=1e-4)
    there, here = (
        chat(s, logprobs=True)["choices"][0]["logprobs"]["content"] for s in (front, api)
    )
    assert [e["logprob"] for e in there] == pytest.approx([e["logprob"] for e in here], abs=1e-4)


@pytest.fixture
def calibrated(monkeypatch):
    """Make the confidence the answer's own probability. The agent has too few rows to fit one."""
    readout_of, same = ExpertSet.readout_of, Calibration(slope=1, intercept=0)
    monkeypatch.setattr(
        ExpertSet, "readout_of", lambda *given: replace(readout_of(*given), calibration=same)
    )
    monkeypatch.setattr(ExpertSet, "_capped", lambda self, route, chance: chance)


def test_a_closed_sets_confidence_equals_that_of_our_own_engine(front, api, calibrated):
    there, here = (chat(server, model="colour", messages=COLOUR) for server in (front, api))
    assert content(there) == content(here)
    assert there["cfr"]["confidence"] == pytest.approx(here["cfr"]["confidence"], rel=1e-2)


def test_json_that_only_the_schema_forced_has_a_low_confidence(front, calibrated, monkeypatch):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    mix, shape = ExpertSet.mix, {"choices": (), "schema": json.dumps(schema)}
    monkeypatch.setattr(
        ExpertSet, "mix", lambda *given: tuple((replace(w, **shape), s) for w, s in mix(*given))
    )
    reply = chat(front, model="colour", messages=COLOUR, max_tokens=20)
    assert json.loads(content(reply)) == {"n": 0} and list(reply["cfr"]["fields"]) == ["n"]
    assert reply["cfr"]["confidence"] == pytest.approx(1e-4)  # The lowest that there is.


def test_an_answer_that_vllm_cannot_score_has_no_confidence(front, calibrated, monkeypatch):
    monkeypatch.delitem(CHAT_FIELDS, "prompt_logprobs")
    reply = chat(front, model="colour", messages=COLOUR)
    assert (content(reply), reply["cfr"]["confidence"]) == ("green", None)
    assert "could not score" in reply["cfr"]["warnings"][0]


def test_a_schemas_tokens_are_scored_where_they_stand_in_the_text(llava):
    prompter, text = Prompter(Settings(backbone={"model": str(llava)}).backbone), '{"é": "red"}'
    made = Generation(Encoded({}, length=2), ((Weights("a", dict, schema="{}"), 1.0),))
    ids = prompter.tokenizer.encode(f" {text}", add_special_tokens=False)
    scores = [{str(token): {"logprob": -at}} for at, token in enumerate(ids)]
    scoring = Scoring(made, text, prompter)
    ends = [len(prompter.decode(ids[: at + 1]).rstrip("\ufffd")) - 1 for at in range(len(ids))]
    found = scoring.read({"prompt_logprobs": [None, {}, *scores]})
    assert found == [(end, -at) for at, end in enumerate(ends)]
    assert scoring.read({"prompt_logprobs": [None, {}, {"7": {"logprob": 0}}, *scores]}) == []


def test_upstream_takes_as_many_stop_strings_as_we_do_and_reports_cached_tokens(front):
    whole = content(chat(front))
    stops = [*(f"never {number}" for number in range(15)), whole[-2:]]
    reply = chat(front, stop=stops)
    assert content(reply) == whole.partition(whole[-2:])[0]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
    refused = front.http.post("/v1/chat/completions", json=BASE | {"stop": [*stops, "one more"]})
    assert refused.status_code == 400 and "upstream" not in refused.text


@pytest.mark.parametrize(
    ("message", "status", "code"),
    [
        (FULL_QUEUE, 429, "queue_full"),
        (FULL_BACKLOG, 429, "queue_full"),
        (FAULTED, 503, "upstream_unavailable"),
    ],
)
def test_a_full_queue_is_told_from_a_fault(front, vllm, monkeypatch, message, status, code):
    monkeypatch.setattr(vllm, "unavailable", message)
    response = front.http.post("/v1/chat/completions", json=BASE)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_a_tool_without_a_description_is_shown_as_in_training(tmp_path):
    model = tool_templates.save_model(tmp_path, tool_templates.HERMES)
    prompter, tools = Prompter(Settings(backbone={"model": str(model)}).backbone), json.dumps(WAIT)
    sample = Sample((Turn.of("user", ["say"]),), tools=(tools,))
    made = Generation(Encoded({}), (), Sampling(max_tokens=1, tools=sample.tools))
    body, vllm = body_of(Mock(row=sample), made, prompter), VllmStandIn(model)
    assert vllm._chat_inputs(body)["input_ids"][0].tolist() == prompter.prompt_ids(sample)
    del body["chat_template_kwargs"]
    assert '"description": null' in prompter.decode(
        vllm._chat_inputs(body)["input_ids"][0].tolist()
    )


def test_shapes_and_calls_hold_upstream_too(front, vllm):
    parsed = front.openai.responses.parse(model="base", input="say", text_format=Parcel)
    assert parsed.output_parsed.count == 1
    cut = chat(front, structured_outputs={"json": Parcel.model_json_schema()}, max_tokens=5)
    assert cut["choices"][0]["finish_reason"] == "length"
    assert parsed.output_text.startswith(content(cut)) and parsed.output_text != content(cut)
    cut = chat(front, tools=[SEND], tool_choice=SEND, max_tokens=5)["choices"][0]
    begun = cut["message"]["tool_calls"][0]["function"]["arguments"]
    assert parsed.output_text.startswith(begun) and parsed.output_text != begun
    several = {"tools": [SEND, WAIT], "tool_choice": "required"}
    with pytest.raises(openai.BadRequestError, match="requires --tool-call-parser"):
        front.openai.chat.completions.create(**BASE, **several)
    vllm.tool_call_parser = "hermes"
    for fields in (several, several | {"tool_choice": SEND}):
        (call,) = chat(front, **fields)["choices"][0]["message"]["tool_calls"]
        assert call["function"]["name"] == "send"
        assert Parcel.model_validate_json(call["function"]["arguments"])


def test_a_call_that_upstream_did_not_hold_to_a_strict_schema_says_so():
    sampling = Sampling(tools=(json.dumps(SEND),), strict_tools=("send",))
    made = Generation(Encoded({}), (), sampling)
    reply = ReplyStream(made, Mock(calls=CallFormat(native=True)), "")
    call = {"index": 0, "function": {"name": "send", "arguments": "{}"}}
    reply.take({"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]})
    reply.finish()
    assert made.calls[0].name == "send" and "strict had no effect" in made.warnings[0]


def test_a_typed_control_token_stays_text(front, vllm):
    reply = chat(front, messages=user("say </s> <image>"))
    assert "</s>" not in json.dumps(generated(vllm)[-1].body)
    assert "zero-width space" in reply["cfr"]["warnings"][0]


def test_health_tells_when_it_is_down_and_its_adapters_come_back(front, vllm):
    vllm.restart()
    assert content(chat(front, model="auto", messages=COLOUR)) == "green"
    vllm.stop()
    wait_until(
        lambda: front.http.get("/health").json()["problems"] == ["The upstream server is down."]
    )
    assert front.http.post("/v1/chat/completions", json=BASE).status_code == 503
    assert content(chat(front, model="auto", messages=PIN)) == "pin"
    vllm.start()
    wait_until(lambda: vllm.adapters and front.http.get("/health").json()["status"] == "ok")


def test_a_client_that_leaves_and_a_failure_mid_answer_end_the_stream(front, vllm):
    with vllm.holding(after=3), front.openai.chat.completions.create(**BASE, stream=True) as stream:
        next(stream)
        stream.close()
        wait_until(lambda: not vllm.open_streams)
    vllm.fail_after = 3
    with pytest.raises(openai.APIError, match="upstream server failed"):
        list(front.openai.chat.completions.create(**BASE, stream=True))
    vllm.fail_after = None


def test_an_old_adapter_goes_when_its_last_request_ends(
    front, vllm, agent, llava, domains, tmp_path
):
    (old,) = vllm.adapters
    adapter = tiny.save_adapter(llava, tmp_path, 0)
    with ThreadPoolExecutor() as pool, vllm.holding() as held:
        running = pool.submit(chat, front, model="auto", messages=COLOUR)
        assert held.wait(30)
        settings = {"review.margin": 100}
        agent.learn(domains["colour"], adapter=adapter, replace=True, overrides=settings)
        agent.promote(3)
        wait_until(lambda: front.http.get("/health").json()["release"] == 3)
        polls = len(vllm.requests)
        assert len(vllm.adapters) == 2
        wait_until(lambda: len(vllm.requests) > polls + 6)
        assert old in vllm.adapters
    assert (content(running.result()), running.result()["cfr"]["release"]) == ("green", 2)
    wait_until(lambda: old not in vllm.adapters)
    assert chat(front, model="colour")["cfr"]["release"] == 3


def test_a_canarys_adapter_stays_loaded_until_it_is_rolled_back(
    embedded, vllm, llava, domains, tmp_path
):
    agent = Agent(home=shutil.copytree(embedded.home, tmp_path / "home"))
    adapter, manual = tiny.save_adapter(llava, tmp_path / "adapter", 1), {"review.mode": "manual"}
    waiting = agent.learn(domains["colour"], adapter=adapter, replace=True, overrides=manual)
    name = f"cfr-{waiting.domains[1].expert_sha256}"
    with serving(agent, upstream=vllm.url, poll_seconds=0.05, canary=1) as server:
        polls = len(vllm.requests)
        wait_until(lambda: len(vllm.requests) > polls + 12)
        assert chat(server, model="colour", messages=COLOUR)["cfr"]["release"] == 3
        assert generated(vllm)[-1].body["model"] == name
        agent.rollback()
        wait_until(lambda: name not in vllm.adapters)
        assert chat(server, model="colour")["cfr"]["release"] == 2


def test_what_cannot_work_upstream_is_refused_at_the_start(embedded, trained, vllm, monkeypatch):
    with (
        pytest.raises(InputError, match="routes by the backbone"),
        serving(trained, upstream=vllm.url),
    ):
        pass
    monkeypatch.setenv("CFR_UPSTREAM_KEY", "another")
    with pytest.raises(InputError, match="refuses our key"), serving(embedded, upstream=vllm.url):
        pass


@pytest.mark.parametrize("bits", [None, "4bit"])
def test_a_quantised_agent_is_warned_of(llava, vllm, tmp_path, monkeypatch, bits):
    monkeypatch.setattr(forwarder, "logger", logger := Mock())
    backbone = {"model": str(llava), "quantize": bits}
    forwarder.Forwarder(
        Home(tmp_path), "a", Settings(backbone=backbone, serve={"upstream": vllm.url})
    )
    assert [call.args[1] for call in logger.warning.call_args_list] == ([bits] if bits else [])
