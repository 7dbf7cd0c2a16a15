import io
import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx2 as httpx
import openai
import pytest
from PIL import Image

from tests import tiny
from tests.plain import Plain
from tests.processes import beyond_loopback, wait_until
from tests.serving.local import half_uploaded
from tests.tiny import user


def test_the_openai_client_chats_and_streams(server):
    messages = user("what colour", tiny.png("green"))
    reply = server.openai.chat.completions.create(model="auto", messages=messages)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("green", "stop")
    assert (reply.cfr["expert"], reply.cfr["release"], reply.usage.completion_tokens) == (
        "colour",
        2,
        2,
    )
    assert server.http.post("/v1/route", json={"messages": messages}).json() == reply.cfr

    long = {"model": "base", "messages": messages, "max_completion_tokens": 40}
    whole = server.openai.chat.completions.create(**long)
    *chunks, last = server.openai.chat.completions.create(
        **long, stream=True, stream_options={"include_usage": True}
    )
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert chunks[-1].choices[0].finish_reason == "length"
    assert last.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 40
    assert (whole.cfr["expert"], whole.cfr["via"], whole.cfr["confidence"]) == (None, "base", None)
    assert [model.id for model in server.openai.models.list()] == ["auto", "base", "bins", "colour"]


def test_sampling_options_reach_the_engine(server):
    def text(**options):
        reply = server.openai.chat.completions.create(
            model="base", messages=user("say"), max_tokens=20, **options
        )
        return reply.choices[0].message.content

    assert text(temperature=1, seed=1) == text(temperature=1, seed=1) != text(temperature=1, seed=2)
    greedy = text()
    assert text(temperature=1, top_p=0) == greedy
    assert text(stop=greedy[5:9]) == greedy[: greedy.index(greedy[5:9])]


def test_greedy_answers_under_mixed_load_equal_plain_peft(server, llava, exported):
    chance, earlier = (
        random.Random(0),
        [("system", "say"), ("user", "the word"), ("assistant", "no")],
    )
    cases = [
        (
            chance.choice(["base", "bins", "colour"]),
            " ".join(chance.sample(tiny.WORDS.split(), 4)),
            [tiny.png(seed=n)] * chance.randint(0, 2),
            earlier[: chance.choice([0, 3])],
        )
        for n in range(32)
    ]

    def ask(case):
        model, question, images, before = case
        messages = [{"role": role, "content": text} for role, text in before] + user(
            question, *images
        )
        reply = server.openai.chat.completions.create(
            model=model, messages=messages, max_tokens=20, extra_body={"force": True}
        )
        return reply.choices[0].message.content.strip()

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(ask, cases))
    plain = {"base": Plain(llava)} | {
        n: Plain(llava, exported / "experts" / n) for n in ("bins", "colour")
    }
    assert answers == [plain[model].answer(*case, max_tokens=20) for model, *case in cases]
    assert server.metric("cfr_batch_size_sum") > server.metric("cfr_batch_size_count")
    assert server.metric('cfr_requests_total{expert="bins"}') >= sum(c[0] == "bins" for c in cases)


def huge_png():
    Image.new("1", (9000, 9000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def linked(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"model": "nope"}, 404, "No expert"),
        ({"audio": {"voice": "a"}}, 400, "audio is not supported"),
        ({"temperature": 3}, 400, "temperature"),
        ({"messages": []}, 400, "messages"),
        ({"messages": user("a " * 900)}, 400, "too long"),
        ({"messages": user("q", b"junk")}, 400, "broken image"),
        ({"messages": user("q", huge_png())}, 400, "image too large"),
        ({"messages": user("q", *[tiny.png()] * 33)}, 400, "too many images"),
        ({"messages": linked("picture.png")}, 400, "opens no URL or path"),
        ({"messages": linked("http://127.0.0.1/a.png")}, 400, "opens no URL or path"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_shape(server, body, status, message, stream):
    body = {"model": "auto", "messages": user("q"), "stream": stream, "presence_penalty": 0} | body
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_broken_and_oversized_bodies_are_refused(server):
    for content, status in [(b"{", 400), (b"[" * 10**5, 400), (b" " * (33 * 2**20), 413)]:
        assert server.http.post("/v1/chat/completions", content=content).status_code == status


def test_only_health_and_the_page_are_open_without_the_key(server):
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()
    statuses = {
        path: httpx.get(server.url + path).status_code for path in ("/", "/health", "/metrics")
    }
    assert statuses == {"/": 200, "/health": 200, "/metrics": 401}
    for path in ("/v1/chat/completions", "/v1/route", "/v1/classify"):
        assert httpx.post(server.url + path, json={}).status_code == 401


def test_it_listens_on_loopback_only_and_starts_without_noise(server):
    assert beyond_loopback(server.family.sockets()) == set()
    assert server.log() == ["Starting", "Serving"]


def test_stalled_uploads_block_nothing_and_aborted_ones_log_nothing(server):
    with ExitStack() as uploads:
        for _ in range(620):
            uploads.enter_context(half_uploaded(httpx.URL(server.url).port))
        assert server.health()["status"] == "ok"
        reply = server.openai.chat.completions.create(model="base", messages=user("say"))
    assert reply.usage.completion_tokens == 6
    wait_until(lambda: server.metric('cfr_errors_total{status="400"}') >= 620)
    assert server.log() == ["Starting", "Serving"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_costing(server, stream):
    body = {"model": "base", "messages": user("say"), "max_tokens": 490, "ignore_eos": True}
    body |= {"stream": stream, "n": 128}

    def open_requests():
        return server.metric("cfr_running_requests") + server.metric("cfr_queue_depth")

    wait_until(lambda: not open_requests())
    before = server.metric("cfr_batch_size_sum")
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as client:
        client.request("POST", "/v1/chat/completions", json.dumps(body), dict(server.http.headers))
        wait_until(lambda: server.metric("cfr_batch_size_sum") > before)
    wait_until(lambda: not open_requests())
    assert server.metric("cfr_batch_size_sum") - before < 128 * 490 / 2
