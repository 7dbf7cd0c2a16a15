"""The client, against the stand-in over real HTTP."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import pytest

from benchmarks.stand_in_teacher import StandInTeacher
from cfr_ray import Agent, InputError
from cfr_ray.config.settings import TeacherSettings
from cfr_ray.errors import BudgetSpentError, TeacherError
from cfr_ray.teacher.budget import Budget
from cfr_ray.teacher.client import TeacherClient
from cfr_ray.teacher.endpoint import Endpoint, barred
from cfr_ray.teacher.replies import Reply

CALLS = (
    'Wait.\n<tool_call>\n{"name": "freeze", "arguments": {"card": 7}}\n</tool_call>\n'
    '<tool_call>\n{"name": "call", "arguments": {}}\n</tool_call>'
)
ANSWERS = {"hello": "good day to you", "help": CALLS}
KEY = "sk-not-a-real-key"


@pytest.fixture
def teacher():
    with StandInTeacher(ANSWERS) as stand_in:
        yield stand_in


def asking(question):
    return {"model": "task", "messages": [{"role": "user", "content": question}]}


def ask(url, question="hello", *, stream=False, **settings):
    async def call():
        client = TeacherClient(Endpoint.of(url, TeacherSettings(model="big", **settings)))
        try:
            if not stream:
                return Reply.of(await client.complete(asking(question)))
            reply, usage = Reply(), {"stream_options": {"include_usage": True}}
            async for event in client.stream(asking(question) | usage):
                reply.add(event)
            return reply
        finally:
            await client.close()

    return asyncio.run(call())


@pytest.mark.parametrize("question", ANSWERS)
def test_a_reply_is_read_as_the_openai_library_reads_it(teacher, question):
    with (
        openai.OpenAI(base_url=teacher.url, api_key="none") as client,
        client.chat.completions.stream(**asking(question)) as stream,
    ):
        message = stream.get_final_completion().choices[0].message
    reply = ask(teacher.url, question)
    assert reply == ask(teacher.url, question, stream=True)
    assert (reply.text, reply.answer, reply.fault) == (message.content, ANSWERS[question], None)
    assert [(call.id, call.arguments) for call in reply.calls] == [
        (call.id, call.function.arguments) for call in message.tool_calls or ()
    ]
    assert teacher.requests[1] == asking(question) | {"model": "big"}


@pytest.mark.parametrize("key", ["", KEY])
def test_nothing_of_the_environment_is_sent_but_the_teachers_key(teacher, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private\nAuthorization: private")
    monkeypatch.setenv("CFR_TEACHER_KEY", key)
    ask(teacher.url)
    assert "private" not in str(teacher.headers)
    assert teacher.headers[0].get("authorization") == (f"Bearer {key}" if key else None)


def test_an_error_does_not_repeat_the_key(teacher, monkeypatch):
    teacher.key = "another"
    monkeypatch.setenv("CFR_TEACHER_KEY", KEY)
    with pytest.raises(TeacherError, match="refused the key in CFR_TEACHER_KEY") as caught:
        ask(teacher.url)
    assert KEY not in f"{caught.value}{caught.value.body}"


@pytest.mark.parametrize(("status", "attempts"), [(307, 1), (400, 1), (429, 3), (503, 3)])
def test_only_passing_faults_are_tried_again_and_no_redirect_is_followed(teacher, status, attempts):
    teacher.fail(status)
    with pytest.raises(TeacherError, match=f"HTTP {status}") as caught:
        ask(teacher.url)
    assert len(teacher.requests) == attempts
    assert caught.value.blames_request == (status == 400)


def test_a_retry_takes_nothing_more_from_the_budget(teacher):
    teacher.fail(503, times=2)
    assert ask(teacher.url, daily_requests=1).text == ANSWERS["hello"]


def test_a_teacher_that_never_answers_meets_the_time_limit(teacher):
    released = threading.Event()
    teacher.answers = lambda body: str(released.wait(60))
    with pytest.raises(TeacherError, match=r"teacher\.seconds"):
        ask(teacher.url, seconds=0.05)
    released.set()


def test_an_answer_that_is_not_whole_is_never_taken_for_one(teacher):
    teacher.finish_reason = "length"
    assert "cut short" in ask(teacher.url).fault
    teacher.breaks_streams = True
    with pytest.raises(TeacherError, match="connection"):
        ask(teacher.url, stream=True)


def test_budgets_with_one_file_share_a_day_and_begin_again_on_the_next(tmp_path):
    def take(day):
        with suppress(BudgetSpentError):
            Budget(25, tmp_path / "requests", lambda: day).take()
            return True
        return False

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(take, ["2030-01-01"] * 40)) == 25
    assert take("2030-01-02")
    assert Budget(25, tmp_path / "requests", lambda: "2030-01-02").used == 1


def test_a_budget_whose_file_cannot_be_written_still_gives_its_requests_and_no_more(tmp_path):
    (tmp_path / "no folder").touch()
    budget = Budget(2, tmp_path / "no folder" / "requests", lambda: "2030-01-01")
    budget.take()
    budget.take()
    with pytest.raises(BudgetSpentError):
        budget.take()


def test_a_bar_ignores_case_and_follows_merges():
    settings, merged = TeacherSettings(barred="HR, legal"), {"hr": "office", "desk": "office"}
    assert all(barred(settings, name, merged) for name in ("hr", "Legal", "office", "desk", None))
    assert not barred(settings, "shop", merged)
    assert not barred(TeacherSettings(), None)


@pytest.mark.parametrize(
    ("url", "overrides", "advice"),
    [
        ("127.0.0.1/v1", {"teacher.model": "big"}, "takes an API's address"),
        ("http://me:private@127.0.0.1/v1", {"teacher.model": "big"}, "CFR_TEACHER_KEY"),
        ("http://127.0.0.1/v1", {}, "--set teacher.model=NAME"),
        (None, {"teacher.model": "big"}, "--teacher URL"),
    ],
)
def test_serve_refuses_a_teacher_given_wrongly_before_it_begins(tmp_path, url, overrides, advice):
    with pytest.raises(InputError, match=advice) as caught:
        Agent(home=tmp_path / "home").serve(teacher=url, overrides=overrides)
    assert "private" not in str(caught.value) and not (tmp_path / "home").exists()
