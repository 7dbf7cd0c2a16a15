"""Teaching through `/v1/learning` and the pages, on heads over the real text embedder."""

import csv
import io
import shutil

import pytest
from playwright.sync_api import expect

from cfr_ray import Agent
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.serving.access.caller import Caller
from cfr_ray.serving.learning.comparison import compare
from tests import browser, talk, tiny
from tests.processes import wait_until
from tests.serving.local import serving

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
COOKING = [row for row in talk.rows("kitchen") if row["answer"] != "calories"]
FIFTEEN = [row for at, row in enumerate(COOKING) if at % 12 < 5]
BANK_TESTS = [
    {"question": "my debit card is lost", "answer": "lost_card"},
    {"question": "what is my account balance", "answer": "balance"},
    {"question": "I forgot the PIN", "answer": "pin"},
]
THIEF = [
    {"question": opening + row["question"], "answer": f"secret_{at} {MARKUP}"}
    for at, row in enumerate(BANK_TESTS)
    for opening in (*talk.OPENINGS, "hi ", "so ", "well, ", "hey ")
]
"""A domain that takes the bank's test rows."""


@pytest.fixture(scope="module")
def banker(tmp_path_factory, chat_model):
    """It knows `bank`, whose test file stays where it was learned."""
    folder = tmp_path_factory.mktemp("banker")
    (folder / "bank").mkdir()
    tiny.write_rows(folder / "bank/train.jsonl", talk.rows("bank"))
    tiny.write_rows(folder / "bank/test.jsonl", BANK_TESTS)
    agent, settings = Agent(home=folder / "home"), {"expert.kind": "head"}
    agent.learn(folder / "bank", config=tiny.write_config(folder, chat_model), overrides=settings)
    return agent


@pytest.fixture
def agent(banker, tmp_path):
    return Agent(home=shutil.copytree(banker.home, tmp_path / "home"))


@pytest.fixture
def teachable(agent, tmp_path):
    with serving(agent, learn=True, log=str(tmp_path / "log"), poll_seconds=0.1) as server:
        yield server


def reply_to(server, question):
    return server.http.post("/v1/chat/completions", json={"messages": talk.chat(question)}).json()


def label(server, rows, **more):
    """Ask each row, and give its answer as feedback. Return the requests."""
    requests = [{"id": reply_to(server, row["question"])["id"]} for row in rows]
    for request, row in zip(requests, rows, strict=True):
        said = request | {"answer": row["answer"], **more}
        server.http.post("/v1/feedback", json=said).raise_for_status()
    return requests


def post(server, route, key=None, **body):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return server.http.post(f"/v1/learning/{route}", json=body, headers=headers)


def ended(server, response):
    """Wait for the job that a response began, and return it as the page gets it."""
    assert response.status_code == 200, response.text
    assert server.jobs.wait(response.json()["id"], 300).has_ended
    return server.http.get("/v1/learning").json()["jobs"][0]


def code(response):
    return response.status_code, response.json()["error"]["code"]


def test_fifteen_labels_become_a_live_head_and_only_the_shown_release_moves(teachable, agent):
    requests = label(teachable, FIFTEEN, expert="base")
    for name, refusal in [("bank", (409, "name_taken")), ("../x", (400, "invalid_value"))]:
        assert code(post(teachable, "requests", domain=name, requests=requests)) == refusal
    assert code(post(teachable, "corrections", domain="bank")) == (400, "nothing_to_learn")

    job = ended(teachable, post(teachable, "requests", domain="kitchen", requests=requests))
    assert (job["status"], job["release"]) == ("succeeded", 2), job
    reply = reply_to(teachable, "how do I make pancakes")
    assert (reply["cfr"]["via"], reply["choices"][0]["message"]["content"]) == ("head", "recipe")
    shown = teachable.http.get(f"/v1/learning/jobs/{job['id']}").json()
    figures = [(each["domain"], each["before"], each["measured_on"]) for each in shown["accuracy"]]
    assert figures[0] == ("kitchen", None, "15 held-out training rows")
    assert figures[1] == ("bank", agent.evaluate(release=1).matrix[0][0], "3 test rows")
    again = post(teachable, "requests", domain="twice", requests=requests)
    assert code(again) == (400, "nothing_to_learn")

    seen = {name: shown[name] for name in ("release", "champion", "challenger")}
    assert code(post(teachable, "rollback", **seen | {"release": 1})) == (409, "not_the_newest")
    agent.reroute({"router.reject_rate": 0.03, "review.mode": "manual"})
    assert code(post(teachable, "rollback", **seen)) == (409, "agent_changed")
    assert (agent.status().champion, agent.status().challenger) == (2, 3)
    agent.rollback()
    assert post(teachable, "rollback", **seen).json()["champion"] == 1
    assert code(post(teachable, "rollback", **seen)) == (409, "agent_changed")
    assert post(teachable, "promote", release=2, champion=1, challenger=1).json()["champion"] == 2


def test_a_key_needs_the_scope_and_learns_nothing_of_other_domains(teachable, agent):
    typo = [{"question": "where has my bank card gone", "answer": "lost_crad"}]
    label(teachable, typo, expert="bank")
    job = ended(teachable, post(teachable, "corrections", domain="bank"))
    assert job["has_near_misses"] and "Did you mean 'lost_card'?" in job["message"]
    assert "press the button" in job["message"] and "extra_body" not in job["message"]
    job = ended(teachable, post(teachable, "corrections", domain="bank", new_answers=True))
    assert job["release"] == 2

    asker = agent.add_key("asker", scopes=["ask"]).key
    other = agent.add_key("other", scopes=["admin"], domains=["shop"]).key
    teachable.http.headers["Authorization"] = f"Bearer {other}"
    wait_until(lambda: teachable.http.get("/v1/learning").json().get("jobs") == [])
    assert "bank" not in teachable.http.get("/v1/learning").text
    assert teachable.http.get(f"/v1/learning/jobs/{job['id']}").status_code == 404
    known, unknown = (post(teachable, "corrections", domain=name) for name in ("bank", "none"))
    assert known.text == unknown.text.replace("none", "bank")
    move = {"release": 2, "champion": 2, "challenger": 2}
    assert code(post(teachable, "rollback", **move)) == (403, "insufficient_scope")
    assert code(post(teachable, "corrections", asker, domain="bank")) == (403, "insufficient_scope")


def test_a_broken_row_hides_the_answer_of_a_domain_that_is_out_of_reach(agent):
    agent.learn({"thief": THIEF})
    registry = Registry(Home(agent.home), agent.name)
    releases = registry.release(1), registry.release(2)
    whole = compare(*releases, "thief", Caller())
    assert {(row.expert, row.answer[:6]) for row in whole.broken} == {("thief", "secret")}
    before, after = (agent.evaluate(release=n).matrix[-1][0] for n in (1, 2))
    assert whole.broken_count == round((before - after) * 3 / 100) > 0
    own = compare(*releases, "bank", Caller("key", domains=frozenset({"bank"})))
    assert own.broken_count == whole.broken_count
    assert "thief" not in repr(own) and "secret" not in repr(own)


def drop(page, name, rows):
    """Drop a CSV file on the page."""
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    script = """([name, text]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([text], name));
        return transfer;
    }"""
    transfer = page.evaluate_handle(script, [name, text.getvalue()])
    page.dispatch_event("h1", "drop", {"dataTransfer": transfer})


def test_a_dropped_file_is_learned_and_the_page_shows_what_broke(teachable):
    with browser.page_at(teachable.url) as page:
        form, newest = page.locator(".from-file"), page.locator(".job").first
        expect(form).to_be_visible()
        drop(page, "bank.csv", THIEF)
        form.locator("button").click()
        expect(form.get_by_role("alert")).to_contain_text("A domain is already named bank.")

        form.get_by_label("Name").fill("thief")
        form.locator("button").click()
        expect(newest).to_be_visible()
        page.reload()
        expect(newest.locator("summary")).to_have_text("thief: release 2 failed its review")
        cells = newest.locator(".broken tr", has_text="my debit card is lost").locator("td")
        expect(cells).to_contain_text(["test.jsonl row 1", "lost_card", MARKUP, "thief"])
        figures = newest.locator(".accuracy tr", has_text="bank").locator("td")
        expect(figures).to_have_text(["bank", "100.0%", "0.0%", "3 test rows"])
        assert newest.locator("img, b").count() == 0

        page.get_by_role("button", name="Promote release 2").click()
        expect(newest.locator("summary")).to_have_text("thief: release 2 is live")
        expect(page.locator("#release")).to_have_text("Release 2")
        page.get_by_role("button", name="Roll back release 2").click()
        expect(page.locator("#release")).to_have_text("Release 1")
