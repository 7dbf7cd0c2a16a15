"""Handing requests to a teacher, through the openai client."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from unittest.mock import Mock

import openai
import pytest

from benchmarks.stand_in_teacher import Refusal, StandInTeacher, asked_in
from cfr_ray import Agent
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.data.sources import check_name
from cfr_ray.feedback.log.reading import read_log
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.serving import dispatcher
from cfr_ray.serving.takeover import domains, tasks
from cfr_ray.serving.takeover.domains import task_of_model
from cfr_ray.teacher import budget
from cfr_ray.teacher.promise import Action, Decision, Promise
from tests import tiny
from tests.processes import wait_until
from tests.serving.local import serving

BALANCE, POEM = "what is my balance", "write a poem about the sea and the moon"
CHAT = "/v1/chat/completions"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def answer(body):
    question = asked_in(body)[0]
    if question == "too hot":
        raise Refusal(400, "temperature is too high.")
    return CALL if body.get("tools") else "balance" if question == BALANCE else "the big answer"


@contextmanager
def taking_over(agent, log, url=None, settings=None, **options):
    """A numbered release is served, so that nothing is learned meanwhile."""
    settings = {"teacher.retries": 0} | (settings or {})
    options |= {"reference": str(agent.status().champion), "poll_seconds": 3600, "log": str(log)}
    with (
        StandInTeacher(answer) as teacher,
        serving(agent, teacher=url or teacher.url, settings=settings, **options) as server,
    ):
        server.teacher = teacher
        yield server


@pytest.fixture
def own_agent(embedded, tmp_path):
    return Agent(home=shutil.copytree(embedded.home, tmp_path / "home"))


@pytest.fixture(scope="module")
def shared(embedded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("takeover")
    agent = Agent(home=shutil.copytree(embedded.home, folder / "home"))
    with taking_over(agent, folder / "log") as running:
        running.agent = agent
        yield running


@pytest.fixture
def server(shared):
    """With a teacher that works, and has seen nothing."""
    wait_until(lambda: not shared.takeover.comparing.waiting)
    shared.teacher.fail(times=0)
    shared.teacher.breaks_streams = False
    shared.teacher.requests.clear()
    shared.takeover._link._failure = None
    return shared


def ask(server, text=BALANCE, *images, model="auto", system=None, **more):
    messages = [{"role": "system", "content": system}] * bool(system) + tiny.user(text, *images)
    return server.openai.chat.completions.create(model=model, messages=messages, **more)


def whole_log(server):
    server.log.writer.flush(60)
    return read_log(server.log.writer.folder, "default", server.log._models)


def logged(server, identity):
    return next(line for line in whole_log(server).requests if identity.startswith(line.id))


def decides(monkeypatch, action):
    monkeypatch.setattr(Promise, "limit", 0.0)
    monkeypatch.setattr(Promise, "decide", lambda _, guess: Decision(action, guess, 1.0))
    verdicts = []
    monkeypatch.setattr(
        Promise, "report", lambda _, decision, agreed, label: verdicts.append(agreed)
    )
    return verdicts


def test_the_teacher_gets_the_callers_body_without_our_fields_or_the_callers_key(server):
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
    sent = {"temperature": 0.5, "response_format": shape}
    extra = {"teacher": True, "min_confidence": 0.1}
    reply = ask(server, POEM, tiny.png(), model="gpt-4.1-mini", extra_body=extra, **sent)
    messages = tiny.user(POEM, tiny.png())
    assert server.teacher.requests == [{"model": "big", "messages": messages, **sent}]
    assert "caller" not in str(server.teacher.headers)
    assert (reply.model, reply.choices[0].message.content) == ("gpt-4.1-mini", "the big answer")
    assert reply.cfr.keys() >= ask(server, extra_body={"teacher": False}).cfr.keys()
    line = logged(server, reply.id)
    assert (line.format, line.via, line.answer) == (2, "teacher", "the big answer")
    assert (line.question, len(line.images), line.model) == (POEM, 1, "gpt-4.1-mini")
    assert line.takeover.task == reply.cfr["task"] == task_of_model("gpt-4.1-mini")
    assert (line.takeover.teacher_model, line.takeover.completion_tokens) == ("big", 3)
    said = {"id": reply.id, "answer": "a better one", "expert": line.takeover.task}
    feedback = server.http.post("/v1/feedback", json=said)
    assert feedback.status_code == 200 and whole_log(server).feedback[-1].id == reply.id


def test_a_stream_brings_tool_calls_and_only_the_usage_that_was_asked_for(server):
    body = {"model": "tools", "messages": tiny.user(POEM), "tools": TOOLS}
    with server.openai.chat.completions.stream(**body) as stream:
        final = stream.get_final_completion()
    (call,) = final.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"} and final.usage is None
    line = logged(server, final.id)
    assert (line.calls[0].name, line.finish_reason) == ("weather", "tool_calls")
    assert line.takeover.prompt_tokens == len(POEM.split())
    chunks = [*ask(server, POEM, stream=True, stream_options={"include_usage": True})]
    assert chunks[0].cfr["via"] == "teacher" and chunks[-1].usage.completion_tokens == 3


def test_a_broken_stream_ends_in_an_error_and_is_logged_as_unfinished(server):
    server.teacher.breaks_streams = True
    stream = ask(server, POEM, stream=True)
    identity = next(stream).id
    with pytest.raises(openai.APIError, match="teacher"):
        list(stream)
    assert logged(server, identity).finish_reason is None


@pytest.mark.parametrize(
    "more",
    [
        {"web_search_options": {"search_context_size": "low"}},
        {"messages": tiny.user("word " * 20_000)},
        {"messages": tiny.user(POEM, b"no image")},
    ],
)
def test_what_we_cannot_take_is_answered_and_not_learned(server, more, monkeypatch):
    monkeypatch.setattr(server.teacher, "answers", lambda body: "the big answer")
    reply = server.http.post(
        CHAT, json={"model": "bank", "messages": tiny.user(POEM)} | more
    ).json()
    assert reply["cfr"]["via"] == "teacher" and "not learned" in reply["cfr"]["warnings"][0]
    line = logged(server, reply["id"])
    assert (line.takeover.task, line.turns, line.answer) == (None, (), "the big answer")
    assert server.http.post("/v1/feedback", json={"id": reply["id"], "answer": "a"}).is_success
    assert server.http.get("/v1/inbox").is_success


def test_the_model_or_the_system_prompt_or_the_router_names_the_task(server):
    named = [ask(server, system=prompt).cfr["task"] for prompt in ("Be a.", "Be b.", "Be a.")]
    assert named[0] == named[2] != named[1] and named[0].startswith("prompt-")
    assert [ask(server, text).cfr["task"] for text in (BALANCE, POEM)] == ["bank", "general"]
    assert ask(server, model="bank", system="Be a.").cfr["task"] == "bank"


def test_every_model_has_a_task_of_its_own_that_can_name_a_domain():
    models = ["gpt-4.1", "gpt-4-1", "gpt/4.1", "4o", "模型", "Auto", "x" * 256, "bank", "Bank", "."]
    names = [check_name(task_of_model(model, ["bank"]), "domain") for model in models]
    assert len({name.casefold() for name in names}) == len(models) and names[-3] == "bank"


@pytest.mark.parametrize("more", [{"teacher": False}, {"force": True}, {"model": "base"}])
def test_a_request_that_opts_out_stays_here(server, more):
    assert ask(server, max_tokens=2, extra_body=more).cfr["via"] in ("head", "base")
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        ask(server, reasoning_effort="high", extra_body=more)
    with pytest.raises(openai.BadRequestError, match="teacher"):
        ask(server, extra_body={"teacher": "no"})
    assert not server.teacher.requests


def test_a_heads_answer_is_compared_and_logged_beside_the_teachers(server, monkeypatch):
    verdicts = decides(monkeypatch, Action.AUDIT)
    replies = [ask(server, text, model="bank") for text in (BALANCE, "I forgot my PIN")]
    assert [reply.cfr["decision"] for reply in replies] == ["audit"] * 2
    kept = [logged(server, reply.id).takeover for reply in replies]
    assert [each.own.answer for each in kept] == ["balance", "pin"]
    assert verdicts == [each.agreed for each in kept] == [True, False]


def test_a_sure_answer_is_given_here_in_each_routes_shape(server, monkeypatch):
    decides(monkeypatch, Action.ANSWER)
    reply, client = ask(server), server.openai
    assert (reply.choices[0].message.content, reply.cfr["via"]) == ("balance", "head")
    assert logged(server, reply.id).takeover.decision == "answer"
    assert "".join(c.choices[0].delta.content or "" for c in ask(server, stream=True)) == "balance"
    with client.responses.stream(model="bank", input=BALANCE) as stream:
        assert stream.get_final_response().output_text == "balance"
    labels = server.http.post("/v1/classify", json={"text": BALANCE}).json()["labels"]
    assert labels[0]["label"] == "balance" and labels[0]["probability"] > 0
    assert ask(server, "what colour", tiny.png(), model="colour").cfr["via"] == "lora"
    assert not server.teacher.requests


def test_a_lora_with_no_limit_generates_after_the_caller_has_the_reply(server):
    reply = ask(server, "what colour", tiny.png(), model="colour")
    assert reply.cfr["via"] == "teacher"
    own = wait_until(lambda: logged(server, reply.id).takeover.own)
    assert (own.answer, own.via) == ("red", "lora")
    assert logged(server, reply.id).takeover.agreed is False


def test_an_answer_in_the_callers_own_shape_can_be_taken_over(server, monkeypatch):
    monkeypatch.setattr(ExpertSet, "confidence", lambda *_: 0.7)  # This LoRA is not calibrated.
    choice = {"structured_outputs": {"choice": ["red", "green"]}}
    asking = partial(ask, server, "what colour", tiny.png(), model="colour")
    reply = asking(extra_body=choice)
    assert wait_until(lambda: logged(server, reply.id).takeover.own).confidence == 0.7
    assert asking(extra_body=choice | {"teacher": False}).cfr["confidence"] is None


def test_the_teachers_reasoning_effort_does_not_keep_a_task_from_being_learned(server, monkeypatch):
    reply = ask(server, model="bank", reasoning_effort="low")
    assert server.teacher.requests[0]["reasoning_effort"] == "low"
    assert logged(server, reply.id).question == BALANCE
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        ask(server, model="bank", reasoning_effort="low", extra_body={"teacher": False})
    decides(monkeypatch, Action.ANSWER)
    assert ask(server, model="bank", reasoning_effort="low").cfr["via"] == "head"


def test_prose_is_compared_by_the_judge(server, monkeypatch):
    monkeypatch.setattr(ExpertSet, "gives_labels", lambda *_: False)
    monkeypatch.setattr(ExpertSet, "confidence", lambda *_: 0.9)
    monkeypatch.setattr(server.teacher, "judge", lambda texts: "yes")
    reply = ask(server, "what colour", tiny.png(), model="colour")
    assert wait_until(lambda: logged(server, reply.id).takeover.agreed)
    _, judged = server.teacher.requests
    assert json.loads(judged["messages"][1]["content"])["reference"] == "the big answer"


def test_only_the_teacher_stores_a_response_and_goes_on_from_it(server, monkeypatch):
    decides(monkeypatch, Action.ANSWER)
    create = partial(server.openai.responses.create, model="bank", input=BALANCE)
    with pytest.raises(openai.BadRequestError, match="Send the earlier turns"):
        create(previous_response_id=create().id)
    assert not server.teacher.requests
    create(store=True)
    with pytest.raises(openai.InternalServerError, match="HTTP 404"):  # The stand-in has only chat.
        create(previous_response_id="resp_ours.resp_theirs")
    assert server.teacher.requests[0]["store"]
    assert server.teacher.requests[1]["previous_response_id"] == "resp_theirs"


def test_classify_asks_the_teacher_for_one_of_the_experts_labels(server):
    reply = server.http.post("/v1/classify", json={"text": BALANCE, "model": "bank"}).json()
    assert reply["labels"] == [{"label": "balance", "probability": None}]
    assert reply["cfr"]["via"] == "teacher" and "lost_card" in str(server.teacher.requests)
    assert server.http.post("/v1/classify", json={"text": POEM}).json()["cfr"]["task"] == "general"
    assert "lost_card" not in str(server.teacher.requests[-1])


def test_a_failing_teacher_leaves_our_own_answer_or_an_error_and_health_says_so(server):
    with pytest.raises(openai.BadRequestError, match="temperature is too high"):
        ask(server, "too hot", model="refused")
    assert server.takeover.tasks.get("refused") is None
    server.teacher.fail(500)
    reply = ask(server)
    assert (reply.choices[0].message.content, reply.cfr["decision"]) == ("balance", "stand_in")
    assert "HTTP 500" in reply.cfr["warnings"][-1]
    with pytest.raises(openai.InternalServerError, match="no answer either"):
        ask(server, POEM, model="new", stream=True)
    assert "teacher is failing" in server.http.get("/health").json()["problems"][0]
    server.teacher.fail(times=0)
    ask(server)
    assert server.http.get("/health").json()["status"] == "ok"


def test_responses_and_completions_go_to_the_teachers_own_routes(api, own_agent, tmp_path):
    """The teacher is another of our servers, which has these routes."""
    url, settings = f"{api.url}/v1", {"teacher.model": "bank"}
    with taking_over(own_agent, tmp_path / "log", url, settings) as server:
        whole = server.openai.responses.create(model="new", input=BALANCE)
        with server.openai.responses.stream(model="new", input=BALANCE) as stream:
            streamed = stream.get_final_response()
        for reply in (whole, streamed):
            assert (reply.output_text, reply.model, reply.cfr["task"]) == ("balance", "new", "new")
            assert server.http.post("/v1/feedback", json={"id": reply.id, "good": True}).is_success
            assert logged(server, reply.id).answer == "balance"
        both = server.openai.completions.create(model="new", prompt=[BALANCE, "I forgot my PIN"])
        assert [choice.text for choice in both.choices] == ["balance", "pin"]
        lines = [line for line in whole_log(server).requests if line.id == both.id]
        assert {line.index: line.answer for line in lines} == {0: "balance", 1: "pin"}


def test_barred_keys_and_domains_stay_here_and_a_key_teaches_only_its_own(own_agent, tmp_path):
    keys = {
        "all": own_agent.add_key("all"),
        "private": own_agent.add_key("private", no_teacher=True),
        "limited": own_agent.add_key("limited", domains="colour"),
    }
    with taking_over(own_agent, tmp_path / "log", settings={"teacher.barred": "BANK"}) as server:

        def post(key, model, text=BALANCE, *images, **more):
            body = {"model": model, "messages": tiny.user(text, *images), "max_tokens": 2} | more
            headers = {"Authorization": f"Bearer {keys[key].key}"}
            return server.http.post(CHAT, json=body, headers=headers)

        with_prompt = [{"role": "system", "content": "Be kind."}, *tiny.user(BALANCE)]
        assert post("all", "auto").json()["cfr"]["via"] == "head"
        assert post("all", "auto", messages=with_prompt).is_success
        assert post("all", "bank", POEM).json()["cfr"]["via"] == "fallback"
        assert post("all", "auto", reasoning_effort="high").status_code == 400
        assert post("all", "Bank").status_code == 404
        assert post("private", "colour", "what colour", tiny.png()).json()["cfr"]["via"] == "lora"
        assert post("limited", "new").status_code == 404
        assert post("limited", "auto").is_success
        assert not server.teacher.requests
        assert post("all", "new").json()["cfr"]["via"] == "teacher"
        messages = with_prompt[:1] + tiny.user("what colour", tiny.png())
        assert post("limited", "auto", messages=messages).json()["cfr"]["task"] in ("colour", None)
        assert keys["all"].key not in str(server.teacher.headers)


def test_a_barred_task_stays_here_also_for_a_key_that_does_not_reach_it(own_agent, tmp_path):
    key = own_agent.add_key("limited", domains="bank").key
    secret = Sample((Turn.of("system", ["Be secret."]),))
    settings = {"teacher.barred": f"general,{domains.task_of_prompt(secret)}"}
    with taking_over(own_agent, tmp_path / "log", settings=settings) as server:
        server.openai = server.openai.with_options(api_key=key)
        assert ask(server, system="Be secret.").cfr["via"] == "head"
        assert ask(server, POEM).cfr["via"] == "fallback"
        assert not server.teacher.requests
        assert ask(server, system="Be open.").cfr["via"] == "teacher"


def test_a_running_server_takes_up_the_bar_of_a_new_release(own_agent, monkeypatch):
    monkeypatch.setattr(domains, "_FRESH_SECONDS", -1)
    monkeypatch.setattr(dispatcher, "_RECENT_STATE_SECONDS", 120)
    with (
        StandInTeacher(answer) as teacher,
        serving(own_agent, teacher=teacher.url, poll_seconds=0.1) as server,
    ):
        assert ask(server).cfr["via"] == "teacher"
        release = own_agent.reroute(overrides={"teacher.barred": "bank"}).champion
        wait_until(lambda: server.http.get("/health").json()["release"] == release)
        assert ask(server).cfr["via"] == "head" and len(teacher.requests) == 1


def test_the_budget_the_tasks_and_their_promises_outlast_a_restart(
    own_agent, tmp_path, monkeypatch
):
    monkeypatch.setattr(budget, "datetime", Mock(now=lambda zone: datetime(2026, 1, 1)))
    settings = {"teacher.max_tasks": 1, "teacher.daily_requests": 5}
    with taking_over(own_agent, tmp_path / "log", settings=settings) as server:
        ask(server, model="first")
        ask(server, model="bank")
        evidence = server.takeover.tasks.get("bank").promise.state()
        assert evidence != Promise(0.95, 0.05).state()
    with taking_over(own_agent, tmp_path / "log", settings=settings) as server:
        assert server.takeover.tasks.get("bank").promise.state() == evidence
        past = ask(server, model="second")
        assert "teacher.max_tasks" in past.cfr["warnings"][0]
        assert logged(server, past.id).takeover.task is None
        monkeypatch.setattr(tasks, "IDLE_SECONDS", 0)
        assert logged(server, ask(server, model="second").id).takeover.task == "second"
        ask(server)
        assert "budget" in ask(server).cfr["warnings"][-1]
        with pytest.raises(openai.InternalServerError, match="budget of 5"):
            ask(server, model="second")
        assert len(server.teacher.requests) == 3
        assert "budget" in server.http.get("/health").json()["problems"][0]


def test_open_hand_overs_are_bounded(server, monkeypatch):
    may_answer = threading.Event()
    monkeypatch.setattr(server.takeover._link, "_most_open", 1)
    monkeypatch.setattr(server.teacher, "answers", lambda _: may_answer.wait(120) and "late")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ask, server, POEM)
        try:
            wait_until(lambda: server.teacher.requests)
            with pytest.raises(openai.RateLimitError):
                ask(server, POEM)
        finally:
            may_answer.set()
    assert first.result().cfr["via"] == ask(server, POEM).cfr["via"] == "teacher"
