"""Feedback and the inbox, on one server that keeps a log."""

import json
import re
import shlex
import shutil
from collections import Counter
from itertools import product
from pathlib import Path

import httpx2 as httpx
import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfr_ray import Agent, InputError, Settings
from cfr_ray.cli.main import run
from cfr_ray.data.call_text import spelled
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.image_files import read_image
from cfr_ray.data.location import Location
from cfr_ray.data.sample import ToolCall, Turn
from cfr_ray.feedback.inbox.listing import listing
from cfr_ray.feedback.inbox.sorting import sort_cases
from cfr_ray.feedback.log.folder import Segment
from cfr_ray.feedback.log.lines import dump_line
from cfr_ray.feedback.log.reply_id import read_id
from cfr_ray.registry.home import Home
from cfr_ray.registry.keys import StoredKey, key_hash, new_key, store_key
from cfr_ray.registry.releases import open_reader
from cfr_ray.registry.store import Registry
from cfr_ray.serving.api.chat import ChatBody
from cfr_ray.serving.api.feedback import FeedbackBody
from tests import talk, tiny
from tests.processes import wait_until
from tests.serving.conftest import KEY, SORRY
from tests.serving.local import serving
from tests.serving.test_clients import WAIT

PIN = "I forgot my PIN"
EGGS = [f"how long do I boil {number} eggs" for number in range(6)]
CALL = {"id": "c1", "type": "function", "function": {"name": "wait", "arguments": "{}"}}
WHOLE = {
    "tools": [WAIT],
    "messages": [
        {"role": "system", "content": "say the word"},
        *tiny.user("what colour", tiny.png(), tiny.png("blue")),
        {"role": "assistant", "content": "red"},
        *tiny.user("is this", tiny.png("green")),
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "yes"},
    ],
}


@pytest.fixture(scope="module")
def running(embedded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logged") / "log"
    with serving(embedded, KEY, log=str(folder), poll_seconds=3600) as server:
        server.folder = folder
        yield server


@pytest.fixture
def logged(running):
    """With an empty log."""
    running.log.writer.flush(20)
    shutil.rmtree(running.folder, ignore_errors=True)
    return running


def ask(server, question, **fields):
    body = {"messages": talk.chat(question)} if isinstance(question, str) else question
    reply = server.http.post("/v1/chat/completions", json=body | fields)
    return reply.raise_for_status().json()["id"]


def tell(server, identity, **fields):
    return server.http.post("/v1/feedback", json={"id": identity, **fields})


def inbox(server, agent, **options):
    server.log.writer.flush(20)
    return agent.inbox(server.folder, **options)


def samples(file):
    checker = Checker(Settings().data)
    rows = checker.rows(find_files(Location.of(file)).train, answers=False)
    assert not checker.problems and not checker.warnings
    return list(rows)


def test_every_route_gives_an_id_that_takes_feedback(logged, embedded, tmp_path):
    client, asked = logged.openai, [f"{PIN} {number}" for number in range(7)]
    chat = [{"model": "auto", "messages": talk.chat(text)} for text in asked]
    ids = [
        client.chat.completions.create(**chat[0], n=2).id,
        [*client.chat.completions.create(**chat[1], stream=True)][-1].id,
        client.responses.create(model="auto", input=asked[2]).id,
        [*client.responses.create(model="auto", input=asked[3], stream=True)][-1].response.id,
        [*client.completions.create(model="auto", prompt=asked[4], stream=True)][-1].id,
    ]
    for identity in ids:
        assert tell(logged, identity, answer="007").json()["release"] == 2
    several = client.completions.create(model="auto", prompt=asked[5:], n=2).id
    assert tell(logged, several, answer="007").json()["error"]["param"] == "index"
    tell(logged, several, answer="007", index=1).raise_for_status()
    found = inbox(logged, embedded, out=tmp_path)
    assert (found.requests, found.corrections, found.warnings) == (7, {"bank": 6}, [])
    rows = {(s.question, *s.answers) for s in samples(found.files["bank"])}
    assert rows == {(text, "007") for text in asked if text != asked[5]}
    with pytest.raises(InputError, match="not an empty folder"):
        inbox(logged, embedded, out=tmp_path)


def test_feedback_may_come_before_its_stream_has_ended(logged, embedded):
    long = {"max_tokens": 400, "extra_body": {"ignore_eos": True}, "stream": True}
    with logged.openai.chat.completions.create(model="base", messages=talk.chat("a"), **long) as s:
        tell(logged, identity := next(s).id, good=False).raise_for_status()
    (doubtful,) = wait_until(lambda: inbox(logged, embedded).doubtful)
    assert (doubtful.id, doubtful.reason) == (identity, "marked wrong")


@pytest.mark.parametrize(
    ("fields", "status", "text"),
    [
        ({}, 400, "at least one of"),
        ({"answer": " "}, 400, "it is empty"),
        ({"answer": "a" * 100_001}, 400, "at most 100000"),
        ({"expert": "auto"}, 400, "Choose from: bank, colour"),
        ({"good": "yes"}, 400, "good"),
        ({"good": True, "rating": 5}, 400, "rating"),
        ({"good": True, "id": "chatcmpl-" + "0" * 32}, 404, "No logged reply"),
    ],
)
def test_bad_feedback_is_refused(logged, fields, status, text):
    reply = logged.http.post("/v1/feedback", json={"id": ask(logged, PIN)} | fields)
    assert reply.status_code == status and text in reply.json()["error"]["message"]


def test_with_no_log_there_is_no_feedback_and_no_inbox(api):
    for reply in (tell(api, ask(api, PIN), good=True), api.http.get("/v1/inbox")):
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "no_log")
    assert api.http.get("/v1/inbox", headers={"Host": "example.test"}).status_code == 403


def test_the_inbox_is_behind_the_key_which_is_not_logged(logged):
    tell(logged, ask(logged, f"is {KEY} my PIN", user=KEY), answer=f"{KEY}?").raise_for_status()
    for path in ("/inbox", "/v1/inbox", "/v1/inbox/images/a.png"):
        assert httpx.get(logged.url + path).status_code == 401
    assert httpx.post(f"{logged.url}/v1/feedback", json={}).status_code == 401
    assert logged.http.get("/v1/inbox/images/..%2Flog.json").status_code == 404
    stored = "".join(file.read_text() for file in logged.folder.glob("*/*"))
    assert KEY not in stored and stored.count("[key]") == 2


def test_a_full_disk_fails_no_request_and_shows_in_health(logged, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Segment, "append", lambda _, lines: Path("/dev/full").write_bytes(lines))
        assert tell(logged, ask(logged, PIN), good=True).status_code == 503
        health = logged.http.get("/health").json()
        assert health["status"] == "degraded" and "No space left" in health["problems"][0]
        assert "cfr_log_dropped_total 2.0" in logged.http.get("/metrics").text
    tell(logged, ask(logged, PIN), good=True).raise_for_status()
    assert logged.http.get("/health").json()["status"] == "ok"


def test_later_feedback_adds_to_earlier_feedback_or_takes_it_back(logged, embedded):
    identity = ask(logged, PIN)
    ask(logged, PIN, model="base", max_tokens=1)

    def after(**fields):
        tell(logged, identity, **fields).raise_for_status()
        found = inbox(logged, embedded)
        return found.corrections, [each.reason for each in found.doubtful], found.labelled

    assert after(expert="colour") == ({}, ["needs an answer"], 0)
    assert after(answer="red") == after(good=False) == ({"colour": 1}, [], 0)
    assert after(expert="base") == ({}, [], 1)
    assert after(good=True) == after(answer="pin") == ({}, [], 0)


def test_whole_conversations_are_learned_as_they_were_asked(logged, embedded, tmp_path):
    call = spelled(Turn("assistant", (), calls=(ToolCall("wait", "{}"),)))
    calling = WHOLE | {"messages": WHOLE["messages"][:4]}
    (tmp_path / "private.png").write_bytes(tiny.png())
    for body, answer in [
        (WHOLE, "blue"),
        (calling, call),
        ({"messages": tiny.user("", tiny.png())}, "green"),
        ({"messages": tiny.user(f"![]({tmp_path}/private.png)")}, "green"),
    ]:
        tell(logged, ask(logged, body, max_tokens=1), answer=answer, expert="colour")
    agent = Agent(home=shutil.copytree(embedded.home, tmp_path / "home"))
    found = inbox(logged, agent, out=tmp_path / "out")
    assert len(found.warnings) == 1 and "names an image file" in found.warnings[0]
    _, with_call, whole = samples(found.files["colour"])
    (asked,) = ChatBody.model_validate_json(json.dumps(WHOLE)).question().samples
    assert [(t.role, t.parts, t.calls) for t in whole.turns] == [
        (t.role, t.parts, t.calls) for t in asked.turns
    ]
    assert [read_image(each).data for each in whole.images] == [p.data for p in asked.images]
    assert whole.tools == asked.tools and with_call.reply.calls[0].name == "wait"
    assert not any(turn.learned for turn in whole.turns if turn.role == "assistant")

    brief = {"train.max_steps": 1, "train.deepspeed": False, "review.margin": 100}
    agent.learn(f"colour={found.files['colour']}", extend=True, overrides=brief)
    after = inbox(logged, agent)
    assert (after.corrections, after.learned) == ({"colour": 1}, 3)
    agent.rollback()
    assert inbox(logged, agent).corrections == {"colour": 4}


def test_a_groups_spreadsheet_keeps_text_as_text_and_conversations_whole(
    logged, embedded, tmp_path
):
    texts = [f"={text}" for text in talk.INTENTS["kitchen"]["cook_time"]]
    for text in texts:
        ask(logged, text)
        ask(logged, {"messages": [{"role": "system", "content": "007"}, *talk.chat(text)]})
    for seed in range(5):
        images = tiny.user("what colour", tiny.png(seed=seed), tiny.png())
        body = WHOLE | {"messages": images} if seed % 2 else {"messages": images}
        tell(logged, ask(logged, body, max_tokens=1), expert="base", answer="007")
    words, images = inbox(logged, embedded, out=tmp_path).groups
    assert (words.size, words.labelled, images.size, images.labelled) == (6, 0, 5, 5)
    assert set(words.examples) == set(texts)
    for group in (words, images):
        as_lines, as_sheet = (
            [(s.turns, s.images, s.tools, s.answers) for s in samples(file)]
            for file in (group.file, group.sheet)
        )
        assert as_lines == as_sheet and len(as_lines) == group.size
    for question, answer, *_ in openpyxl.load_workbook(words.sheet).active.iter_rows(min_row=2):
        assert (question.data_type, answer.value, answer.number_format) == ("s", None, "@")


def test_a_classification_is_corrected_and_learned(vit, tmp_path):
    agent, brief = Agent(home=tmp_path / "home"), {"train.epochs": 1, "train.deepspeed": False}
    for colour, seed in product(tiny.COLOURS, range(2)):
        (folder := tmp_path / "hues" / colour).mkdir(parents=True, exist_ok=True)
        (folder / f"{seed}.png").write_bytes(tiny.png(colour, seed))
    lear = {"method": "lear", "backbone.model": vit, "lear": {"blocks": 1, "width": 8}}
    agent.learn(tmp_path / "hues", overrides=lear | brief)
    with serving(agent, log=str(tmp_path / "log")) as server:
        reply = server.http.post("/v1/classify", json={"image": tiny.data_uri(tiny.png(seed=9))})
        tell(server, reply.json()["id"], answer="blue").raise_for_status()
    file = agent.inbox(tmp_path / "log", out=tmp_path / "out").files["hues"]
    assert agent.learn(f"hues={file}", extend=True, overrides=brief).domains[0].rows == 7
    assert "Logs from" in " ".join(agent.forget("hues", purge=True).purge.not_reached)


def test_a_domain_drifts_when_its_requests_move_away(logged, embedded):
    questions = [row["question"] for row in talk.rows("bank")[::3]]
    logged.openai.completions.create(model="auto", prompt=questions)
    calm = inbox(logged, embedded).drift
    assert (calm["bank"].requests, calm["bank"].drifted, calm["colour"].far) == (16, False, None)
    moved = [f"{question} before my holiday in Spain" for question in questions]
    logged.openai.completions.create(model="auto", prompt=moved)
    assert inbox(logged, embedded).drift["bank"].drifted


def test_unrelated_traffic_is_no_drift(logged, embedded):
    own = [row["question"] for row in talk.rows("bank")[::6]]
    logged.openai.completions.create(model="auto", prompt=own)
    for model in ("auto", "bank"):
        unrelated = [f"{row['question']} {model}" for row in talk.rows("kitchen")[::2]]
        logged.openai.completions.create(model=model, prompt=unrelated)
    drift = inbox(logged, embedded).drift
    assert drift["bank"].requests >= 32 and drift["bank"].turned_away > 50
    assert not any(each.drifted for each in drift.values())


def test_unfamiliar_requests_to_a_named_domain_form_a_group_of_their_own(logged, embedded):
    identities = [ask(logged, text, model="bank") for text in EGGS]
    for number in range(5):
        ask(logged, f"will it rain in Oslo on day {number}")
    tell(logged, identities[0], answer="cook_time").raise_for_status()
    found = inbox(logged, embedded)
    named, free = found.groups
    assert (named.domain, named.size, named.labelled, found.corrections) == (
        "bank",
        6,
        1,
        {"bank": 1},
    )
    assert (named.topic, free.topic, free.domain) == ("boil, eggs, long", "day, oslo, rain", None)


def test_the_printed_commands_work_when_they_are_pasted(
    logged, embedded, tmp_path, monkeypatch, capfd
):
    home = shutil.copytree(embedded.home, tmp_path / "my home")
    monkeypatch.chdir(tmp_path)
    tell(logged, ask(logged, PIN), answer="lost_card")
    for at, text in enumerate(EGGS):
        tell(logged, ask(logged, text), answer=f"label {at % 2}")

    def paste(line):
        """Return the commands that it prints."""
        capfd.readouterr()
        assert run(shlex.split(line)[1:]) in (0, 3)  # With no test rows, a release waits.
        return re.findall(r"^  (cfr .*)", capfd.readouterr().out, re.MULTILINE)

    (write,) = paste(shlex.join(["cfr", "inbox", str(logged.folder), "--home", str(home)]))
    correct, learn_group = paste(write)
    assert "boil_eggs=" in learn_group
    paste(correct)

    with serving(agent := Agent(home=home), log=str(logged.folder), poll_seconds=3600) as server:
        (lines,) = server.http.get("/v1/inbox").json()["commands"].values()
        for number in range(7):  # A larger group takes the first one's number.
            ask(server, f"will it rain in Oslo on day {number}")
    for line in lines:
        paste(line)
    rows = {each.name: each.rows for each in agent.status(release="challenger").domains}
    assert rows["boil_eggs"] == 6
    assert agent.inbox(logged.folder).learned == 7


def test_a_key_with_domains_sees_nothing_of_the_others(embedded, tmp_path):
    agent = Agent(home=shutil.copytree(embedded.home, tmp_path / "home"))
    key = new_key()
    stored = StoredKey(
        sha256=key_hash(key),
        scopes=("ask", "feedback"),
        domains=("bank",),
        rate_limit=None,
        created="",
    )
    store_key(Registry(Home(agent.home), agent.name), "bank", stored)
    headers = {"Authorization": f"Bearer {key}"}
    with serving(agent, KEY, log=str(tmp_path / "log"), poll_seconds=3600) as server:
        picture = {"messages": tiny.user("what hue", tiny.png())}
        tell(server, ask(server, picture, model="colour", max_tokens=1), answer="pink")
        tell(server, ask(server, "what is my balance"), expert="colour", answer="pink")
        tell(server, ask(server, "a private stray question"), answer="pink")
        tell(server, ask(server, PIN), answer="lost_card")
        body = {"messages": talk.chat(EGGS[0])}
        server.http.post("/v1/chat/completions", json=body, headers=headers).raise_for_status()

        seen = server.http.get("/v1/inbox", headers=headers).raise_for_status()
        assert (seen.json()["requests"], seen.json()["corrections"]) == (2, {"bank": 1})
        assert EGGS[0] in seen.text
        assert not re.search(f"colour|pink|private|{re.escape(str(tmp_path))}", seen.text)
        (image,) = (tmp_path / "log/images").iterdir()
        path = f"/v1/inbox/images/{image.name}"
        assert server.http.get(path, headers=headers).status_code == 404
        assert server.http.get(path).status_code == 200


def test_an_empty_agent_has_groups_and_commands(chat_model, tmp_path, monkeypatch):
    agent = Agent(home=tmp_path / "home")
    monkeypatch.setattr("cfr_ray.serving.server.running", lambda *_: None)
    agent.serve(config=tiny.write_config(tmp_path, chat_model))
    with serving(agent, log=str(tmp_path / "log"), poll_seconds=3600) as server:
        assert server.http.get("/v1/inbox").json()["requests"] == 0
        identities = [ask(server, text) for text in EGGS]
        tell(server, identities[0], answer="cook_time")
        found = server.http.get("/v1/inbox").json()
    assert [(group["topic"], group["size"]) for group in found["groups"]] == [
        ("boil, eggs, long", 6)
    ]
    assert found["commands"]["group-1"][1].startswith("cfr learn boil_eggs=")
    rows = [{"question": text, "answer": f"label {at % 2}"} for at, text in enumerate(EGGS)]
    agent.learn({"eggs": rows}, overrides={"expert.kind": "head"})
    after = agent.inbox(tmp_path / "log")
    assert not after.groups and not after.doubtful


SAID = st.fixed_dictionaries(
    {},
    optional={
        "answer": st.sampled_from(["pin", "lost_card", "cook_time", SORRY]),
        "expert": st.sampled_from(["bank", "colour", "base"]),
        "good": st.booleans(),
        "replace": st.just(True),
    },
).filter(bool)


def test_every_feedback_that_is_saved_is_on_some_list(logged, embedded):
    texts = [PIN, PIN, "what is my balance", "who won the war", "who won the war", *EGGS]
    identities = [ask(logged, text) for text in texts]
    for model, text in product(["bank", "base"], [PIN, "sing me a song"]):
        identities.append(ask(logged, text, model=model, max_tokens=1))
    logged.log.writer.flush(20)
    folder, limits = logged.log.writer.folder, {}
    release = open_reader(Home(embedded.home), embedded.name).release("challenger")

    @settings(max_examples=25)
    @given(st.lists(st.tuples(st.sampled_from(identities), SAID), min_size=5, max_size=25))
    def check(sent):
        shutil.rmtree(logged.folder / "feedback", ignore_errors=True)
        segment, standing = Segment(folder, "feedback"), {}
        for identity, fields in sent:
            reply = read_id(identity, embedded.name)
            body = FeedbackBody(id=identity, **fields)
            segment.append(dump_line(body.feedback(embedded.name, reply, ["bank", "colour"])))
            standing[identity] = fields
        found = sort_cases(folder, embedded.name, release, known_limits=limits)
        lists = listing(found, len(identities), None)["lists"]
        shown = {i["id"]: i["feedback"] for own in lists.values() for i in own if i["feedback"]}
        standing = {i: said for i, said in standing.items() if said != {"replace": True}}
        assert shown.keys() == standing.keys()
        for identity, said in standing.items():
            said = {name: value for name, value in said.items() if name != "replace"}
            assert shown[identity].items() >= said.items()
        # A label is only put aside for another feedback on the same question.
        questions = Counter(
            i["turns"][0]["parts"][0]
            for i in {i["id"]: i for own in lists.values() for i in own if i["feedback"]}.values()
        )
        for item in lists["other"]:
            assert "answer" not in item["feedback"] or questions[item["turns"][0]["parts"][0]] > 1

    check()
