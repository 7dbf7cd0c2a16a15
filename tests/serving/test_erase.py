"""`cfr inbox --erase-user`."""

import asyncio
import json
import shlex
import shutil
import threading
from pathlib import Path

import pytest

from cfr_ray import Agent, InputError, Settings, StorageError
from cfr_ray.cli.main import run
from cfr_ray.data.location import Location
from cfr_ray.data.sample import question_sample
from cfr_ray.feedback.log import erasing
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.feedback.log.lines import Feedback
from cfr_ray.feedback.log.users import folder_secrets, user_hash
from cfr_ray.serving.protocol import ApiError, Question
from cfr_ray.serving.request_log import Exchange, RequestLog
from tests import talk, tiny
from tests.serving.local import serving
from tests.serving.test_log import UPDATE

COLOUR = "what colour is it ?"


@pytest.fixture
def agent(embedded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Agent(home=shutil.copytree(embedded.home, tmp_path / "home"))


def ask(server, user, messages, answer=None, model="bank"):
    reply = server.openai.chat.completions.create(model=model, messages=messages, user=user).id
    if answer:
        said = {"id": reply, "answer": answer, "expert": model}
        server.http.post("/v1/feedback", json=said).raise_for_status()
    server.log.writer.flush(60)
    return reply


def contents(folder):
    return b"".join(file.read_bytes() for file in sorted(Path(folder).rglob("*")) if file.is_file())


def rows_of(agent, name):
    return next(d.rows for d in agent.status(release="challenger").domains if d.name == name)


def test_a_person_leaves_the_log_and_their_rows_can_be_forgotten(agent, capfd):
    own, shared = tiny.png("red", 1), tiny.png("blue", 2)
    chat = talk.chat("hello", "balance", "my purse went missing on the bus")
    with serving(agent, log="log", poll_seconds=3600) as server:
        replies = [
            ask(server, "ada", tiny.user("what is left, says Ada", tiny.png("red", 3)), "transfer"),
            ask(server, "ada", chat, "pin"),
            ask(server, "ada", tiny.user("what is my balance")),  # A row of the first training.
            ask(server, "ada", tiny.user(COLOUR, own), model="colour"),
            ask(server, "ada", tiny.user(COLOUR, shared), model="colour"),
        ]
        others = ask(server, "bob", tiny.user("what is Bob's balance"), "pin")
        ask(server, None, tiny.user(COLOUR, shared), model="colour")
        agent.learn(f"bank={agent.inbox('log', out='todo').files['bank']}", extend=True)
        learned, before = rows_of(agent, "bank"), contents("log")

        Path("file").touch()
        with pytest.raises(StorageError, match="Nothing was erased"):
            agent.erase_user("log", "ada", out="file/rows")
        with pytest.raises(InputError, match="in the log"):
            agent.erase_user("log", "ada", out="log/rows")
        assert contents("log") == before

        assert run(["inbox", "log", "--erase-user", "ada", "--home", str(agent.home)]) == 0
        printed, left = capfd.readouterr().out, contents("log")
        assert "requests 5, images 2, feedback 2" in printed
        words = (b"says Ada", b"my purse")  # One short word could turn up in the base64 features.
        assert not any(each in left for each in (*map(str.encode, replies), *words, own))
        assert shared in left and left.count(others.encode()) == 3
        late = server.http.post("/v1/feedback", json={"id": replies[0], "answer": "Ada's"})
        assert late.status_code == 404
        assert ask(server, "ada", tiny.user("I am back")).encode() in contents("log")

    (command,) = [line for line in printed.splitlines() if "cfr forget" in line]
    assert run(shlex.split(command)[1:]) == 0
    assert rows_of(agent, "bank") == learned - 2
    again = agent.erase_user("log", "ada")
    assert (again.requests, again.learned) == (1, [])
    assert "no request" in agent.erase_user("log", "ada").warnings[0]


def test_the_rows_are_read_whatever_columns_the_domain_began_with(agent):
    reading = {"data.template": "{said}", "data.columns.answer": "intent", "data.ignore": "id"}
    rows = [{"said": row["question"], "intent": row["answer"]} for row in talk.rows("kitchen")]
    agent.learn({"kitchen": rows}, overrides=reading | {"domains.kitchen.expert.kind": "head"})
    with serving(agent, log="log", poll_seconds=3600) as server:
        ask(server, "ada", tiny.user("how do I make pancakes"), "swap", model="kitchen")
    agent.learn(f"kitchen={agent.inbox('log', out='todo').files['kitchen']}", extend=True)
    (found,) = agent.erase_user("log", "ada", out="rows").learned
    assert [row["answer"] for row in tiny.read_rows(Path(found.file))] == ["swap"]
    assert run(shlex.split(found.command)[1:]) == 0
    assert rows_of(agent, "kitchen") == len(rows)


def test_a_line_that_was_cut_short_is_erased_too(tmp_path):
    log = RequestLog("default", Settings(serve={"log": str(tmp_path)}))
    log.keep(exchange(log, "ada"))
    log.writer.close()
    (file,) = (tmp_path / "requests").iterdir()
    file.write_text("".join(file.read_text().partition("asked by ada")[:2]))
    users = {user_hash(secret, "ada") for secret in folder_secrets(log.writer.folder)}
    assert erasing.PersonInLog(log.writer.folder, "default", users).delete().requests == 1
    assert file.read_text() == ""


def test_the_log_of_an_export_is_erased_by_its_own_secret(agent):
    exported = Agent(home=agent.export("export").folder)
    with serving(exported, log="log") as server:
        ask(server, "ada", tiny.user("what is my balance"), "pin")
    erased = exported.erase_user("log", "ada")
    assert (erased.requests, erased.feedback, erased.learned[0].domain) == (1, 1, None)


def exchange(log, user):
    question = Question((question_sample(f"asked by {user}", []),), "auto", user=user)
    return Exchange(log.new_id("chatcmpl-", question, UPDATE), "/", question, [UPDATE], None)


@pytest.mark.parametrize("scheme", ["", "mock://bucket"])
def test_erasing_holds_while_a_server_writes(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(erasing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr("cfr_ray.feedback.log.writer._PAUSE_IN_BUCKET", 0)
    place = f"{scheme}{tmp_path}/log"
    for part in ("requests", "feedback", "erased", "secrets") if scheme else ():
        system, path = (Location.of(place) / part).resolved
        system.create_dir(path)  # Unlike a bucket, pyarrow's mock has folders.
    log, folder = (
        RequestLog("default", Settings(serve={"log": place})),
        LogFolder(Location.of(place)),
    )
    unfinished, kept, stop = exchange(log, "ada"), [], threading.Event()

    def bob_asks():
        kept.append(exchange(log, "bob"))
        log.keep(kept[-1])
        log.writer.flush(60)

    def traffic():
        while not stop.is_set():
            bob_asks()

    bob_asks()
    log.keep(exchange(log, "ada"))
    bob_asks()
    users = {user_hash(secret, "ada") for secret in folder_secrets(folder)}
    thread = threading.Thread(target=traffic if not scheme else None)  # A bucket has no lock.
    thread.start()
    try:
        assert erasing.PersonInLog(folder, "default", users).delete().requests == 1
    finally:
        stop.set()
        thread.join()
    log.keep(unfinished)
    said = Feedback(format=1, kind="feedback", agent="default", time=0, id=unfinished.id, good=True)
    with pytest.raises(ApiError, match="reply_not_found"):
        asyncio.run(log.keep_feedback(said, None))
    bob_asks()
    log.writer.close()
    text = b"".join(file.location.read() for file in folder.files("requests"))
    assert [json.loads(line)["id"] for line in text.splitlines()] == [each.id for each in kept]
