"""Stored keys: their scopes, domains, caches and rate limits."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from cfr_ray import Agent, InputError, NotFoundError
from cfr_ray.cli.main import run
from cfr_ray.models.backbone import Backbone
from cfr_ray.registry import keys
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Part
from cfr_ray.registry.some_domains import only_domains
from cfr_ray.registry.store import Registry
from cfr_ray.serving import server as server_module
from cfr_ray.serving.access.rate_limit import RateLimits
from tests import talk, tiny
from tests.processes import wait_until
from tests.serving.local import serving
from tests.vllm_stand_in import VllmStandIn

BALANCE, COLOUR = "what is my balance", "what colour is it ?"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module", autouse=True)
def no_delay():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(keys, "FRESH_SECONDS", 0)
        yield


def copy_of(agent, folder):
    return Agent(home=shutil.copytree(agent.home, folder / "home"))


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def server(embedded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    agent = copy_of(embedded, folder)
    made = {
        "all": agent.add_key("all", scopes="admin"),
        "asker": agent.add_key("asker"),
        "teller": agent.add_key("teller", scopes="ask,feedback,admin", domains="bank"),
        "reviewer": agent.add_key("reviewer", scopes="feedback", domains=["bank"]),
        "painter": agent.add_key("painter", scopes="ask,feedback", domains="colour"),
    }
    with serving(agent, log=str(folder / "log"), poll_seconds=3600) as running:
        running.agent, running.folder = agent, folder
        running.keys = {name: bearer(each.key) for name, each in made.items()}
        yield running


def ask(server, headers, text=BALANCE, *images, path=CHAT, model="auto", **more):
    body = {"model": model, "messages": tiny.user(text, *images), "max_tokens": 2, **more}
    return server.http.post(path, json=body, headers=headers)


def test_the_commands_print_a_key_once_and_store_only_its_hash(embedded, tmp_path, capfd):
    agent = copy_of(embedded, tmp_path)

    def cfr(*arguments):
        status = run(["keys", *arguments, "--home", str(agent.home)])
        return status, capfd.readouterr().out

    options = ["--scopes", "ask,feedback,learn,admin", "--domains", "bank,later", "--json"]
    made = json.loads(cfr("add", "shop", *options)[1])
    assert (made["domains"], len(made["scopes"])) == (["bank", "later"], 4)
    assert "No domain is named later" in made["warnings"][0]
    assert made["key"].encode() not in (agent.home / "mlflow.db").read_bytes()
    assert "key: cfr-key-" in cfr("add", "other")[1]
    listed = cfr("list")[1] + cfr("list", "--json")[1]
    assert "shop" in listed and made["key"] not in listed
    assert keys.key_hash(made["key"]) not in listed
    assert [cfr(*each)[0] for each in (["add", "Shop"], ["remove", "none"], ["off"])] == [2, 2, 2]
    assert "shop" not in cfr("remove", "shop")[1]
    exported = Home(agent.export(tmp_path / "export") and tmp_path / "export")
    assert keys.requires_keys(Home(agent.home), "default")
    assert not keys.requires_keys(exported, "default")


@pytest.mark.parametrize(
    "options", [{"scopes": "read"}, {"scopes": ""}, {"domains": ""}, {"rate_limit": 0}]
)
def test_a_limit_that_makes_no_sense_is_refused(tmp_path, options):
    with pytest.raises(InputError):
        Agent(home=tmp_path / "home").add_key("shop", **options)
    assert not (tmp_path / "home").exists()


def test_keys_hold_with_no_restart_and_the_last_one_leaves_the_server_shut(embedded, tmp_path):
    agent = copy_of(embedded, tmp_path)
    with serving(agent, poll_seconds=3600, allow_no_key=True) as server:
        assert ask(server, {}).status_code == 200
        key = bearer(agent.add_key("shop").key)
        assert [ask(server, each).status_code for each in ({}, bearer("x"), key)] == [401, 401, 200]
        assert agent.remove_key("shop").required
        assert [ask(server, each).status_code for each in ({}, key)] == [401, 401]
        agent.turn_keys_off()
        assert ask(server, {}).status_code == 200


def test_an_outage_keeps_the_known_keys_and_opens_nothing(embedded, tmp_path, monkeypatch):
    agent = copy_of(embedded, tmp_path)
    key = bearer(agent.add_key("shop", domains="bank").key)

    def down(*_):
        raise MlflowException("It is down.")

    with serving(agent, poll_seconds=3600) as server:
        first = Registry(Home(agent.home), "default").release("champion")
        wait_until(lambda: server.replica._views._routers)
        monkeypatch.setattr(MlflowClient, "get_registered_model", down)
        monkeypatch.setattr(type(first), "router", down)
        assert [ask(server, each).status_code for each in (key, {})] == [200, 401]
        assert "keys" in server.http.get("/health").json()["problems"][0]
    monkeypatch.undo()
    monkeypatch.setattr(MlflowClient, "get_registered_model", down)
    with serving(agent, key="the admin's", first=first) as server:
        assert ask(server, bearer("x")).status_code == 503
        assert ask(server, key).json()["error"]["code"] == "keys_unavailable"
        assert ask(server, bearer("the admin's")).status_code == 200


def test_stored_keys_protect_a_server_beyond_loopback(server, embedded, monkeypatch):
    monkeypatch.delenv("CFR_API_KEY", raising=False)
    monkeypatch.setattr(server_module, "show_only_the_deployments_logs", Mock(side_effect=EOFError))
    monkeypatch.setattr(server_module, "free_port", Mock())
    with pytest.raises(InputError, match="keys add"), embedded.serve("0.0.0.0"):
        pass
    with pytest.raises(EOFError), server.agent.serve("0.0.0.0"):  # It got past the check.
        pass


def test_a_key_opens_only_its_scopes(server):
    def statuses(name):
        paths = ("/v1/models", "/v1/inbox", "/metrics")
        return [server.http.get(path, headers=server.keys[name]).status_code for path in paths]

    assert statuses("asker") == [200, 403, 403]
    assert statuses("reviewer") == [403, 200, 403]
    assert statuses("all") == [200, 200, 200]
    said = {"id": ask(server, server.keys["asker"]).json()["id"], "good": True}
    refused = server.http.post("/v1/feedback", json=said, headers=server.keys["asker"])
    assert (refused.status_code, "feedback" in refused.json()["error"]["message"]) == (403, True)


def test_a_key_with_domains_gets_what_an_agent_of_only_those_gives(server, tmp_path):
    alone = copy_of(server.agent, tmp_path)
    alone.forget("colour")
    questions = [(BALANCE,), (COLOUR,), (COLOUR, tiny.png()), (talk.STRANGERS[0],)]
    for text, *images in questions:
        expected = alone.ask(text, images, release="challenger")
        reply = ask(server, server.keys["teller"], text, *images, max_tokens=50)
        given = reply.json()["cfr"]
        assert "colour" not in reply.text
        assert (given["expert"], given["warnings"]) == (expected.expert, expected.warnings)
        for figure in ("scores", "familiarity", "confidence"):
            assert given[figure] == pytest.approx(getattr(expected, figure), abs=1e-4)
    assert ask(server, server.keys["all"], COLOUR, tiny.png()).json()["cfr"]["expert"] == "colour"


def test_the_canary_tells_nothing_of_a_new_domain(server, tmp_path):
    agent, teller = copy_of(server.agent, tmp_path), server.keys["teller"]
    manual = {"review.mode": "manual", "domains.kitchen.expert.kind": "head"}
    waiting = agent.learn({"kitchen": talk.rows("kitchen")}, overrides=manual).release
    with serving(agent, canary=0.9999999, poll_seconds=3600) as trial:
        assert ask(trial, server.keys["all"], model="kitchen").json()["cfr"]["release"] == waiting
        reply = ask(trial, teller, "how do I make pancakes").json()["cfr"]
        assert (reply["release"], reply["scores"]) == (waiting, {"bank": 1})
        known, unknown = (ask(trial, teller, model=name).text for name in ("kitchen", "nothing"))
        assert known == unknown.replace("nothing", "kitchen")


def test_anothers_domain_is_like_one_that_does_not_exist(server):
    teller = server.keys["teller"]
    reply = ask(server, teller).json()["id"]

    def refusals(name):
        said = {"id": reply, "expert": name}
        responses = [
            ask(server, teller, model=name),
            ask(server, teller, model=name, path="/v1/route"),
            server.http.get(f"/v1/models/{name}", headers=teller),
            server.http.post("/v1/feedback", json=said, headers=teller),
        ]
        return [(each.status_code, each.text.replace(f"'{name}'", "")) for each in responses]

    assert refusals("colour") == refusals("nothing")
    assert [status for status, _ in refusals("colour")] == [404, 404, 404, 400]
    models = server.http.get("/v1/models", headers=teller).json()["data"]
    assert [each["id"] for each in models] == ["auto", "base", "bank"]
    ask(server, server.keys["painter"], COLOUR, tiny.png())
    metrics = server.http.get("/metrics", headers=teller).text
    assert 'key="teller"' in metrics and "colour" not in metrics and "painter" not in metrics


def test_a_merged_name_needs_both_its_names(server):
    release = Registry(Home(server.agent.home), "default").release("champion")
    bank, colour = release.manifest.domains
    merged = bank.model_copy(update={"parts": dict.fromkeys(["cards", "loans"], Part(tests=()))})
    manifest = release.manifest.model_copy(update={"domains": (merged, colour)})
    release = replace(release, manifest=manifest)
    assert only_domains(release, {"bank", "cards"}).manifest.merged_into == {"cards": "bank"}
    with pytest.raises(NotFoundError, match=r"Choose from: auto, base\.$"):
        only_domains(release, {"cards"}).expert_set().require("cards")


def test_feedback_reaches_only_the_replies_that_a_key_may_see(server):
    def status(name, reply):
        said = {"id": reply.json()["id"], "good": True}
        return server.http.post("/v1/feedback", json=said, headers=server.keys[name]).status_code

    of_bank = ask(server, server.keys["asker"])
    assert [status(name, of_bank) for name in ("reviewer", "painter", "all")] == [200, 404, 200]
    turned_away = ask(server, server.keys["painter"])
    assert turned_away.json()["cfr"]["expert"] is None
    assert [status(name, turned_away) for name in ("painter", "reviewer")] == [200, 404]


def test_cached_prefixes_and_images_are_not_shared_between_keys(server, monkeypatch):
    seen, see = [], Backbone.see
    monkeypatch.setattr(Backbone, "see", lambda *given: seen.append(1) or see(*given))

    def cached(name, *images):
        before = len(seen)
        reply = ask(server, server.keys[name], "say it " * 20, *images, model="base").json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0, len(seen) - before

    order = ("asker", "asker", "all")
    assert [cached(name)[0] for name in order] == [False, True, False]
    image = tiny.png("blue", 7)
    assert [cached(name, image) for name in order] == [(False, 1), (True, 0), (False, 1)]


def test_vllm_gets_a_salt_and_image_ids_for_each_key(server, tmp_path):
    exported = server.agent.export(tmp_path / "export", target="vllm")
    with (
        VllmStandIn.from_command(exported.vllm.upstream_command) as vllm,
        serving(copy_of(server.agent, tmp_path), upstream=vllm.url) as front,
    ):
        marks = []
        for name in ("asker", "asker", "painter"):
            before = len(vllm.requests)
            assert ask(front, server.keys[name], COLOUR, tiny.png(), max_tokens=9).is_success
            bodies = [each.body for each in vllm.requests[before:] if each.path == CHAT]
            (mark,) = {(b["cache_salt"], b["messages"][0]["content"][0]["uuid"]) for b in bodies}
            marks.append(mark)
    assert marks[0] == marks[1] and set(marks[0]).isdisjoint(marks[2])


def test_a_rate_limit_holds_for_its_key_alone_and_is_counted(server):
    key = bearer(server.agent.add_key("slow", rate_limit=2).key)
    replies = [server.http.get("/v1/models", headers=key) for _ in range(3)]
    assert [each.status_code for each in replies] == [200, 200, 429]
    assert 1 <= int(replies[2].headers["Retry-After"]) <= 60
    assert ask(server, server.keys["asker"]).is_success
    metrics = server.http.get("/metrics", headers=server.keys["all"]).text
    assert 'cfr_key_requests_total{key="slow"} 3.0' in metrics
    assert 'cfr_key_errors_total{key="slow",status="429"} 1.0' in metrics
    assert 'cfr_key_tokens_total{key="asker",kind="prompt"}' in metrics


def test_a_refused_request_does_not_put_off_the_next():
    limits = RateLimits()
    waits = [limits.wait("shop", 2, now) for now in (0, 10, 20, 59, 60, 61, 70)]
    assert waits == [0, 0, 40, 1, 0, 9, 0]


def test_the_log_has_a_keys_name_and_no_key_or_user(server):
    pasted = server.keys["painter"]["Authorization"]
    reply = ask(server, server.keys["teller"], f"my key is {pasted}", user="ada@example.org").json()
    said = {"id": reply["id"], "answer": pasted}
    assert server.http.post("/v1/feedback", json=said, headers=server.keys["teller"]).is_success
    text = "".join(file.read_text() for file in (server.folder / "log").rglob("*.jsonl"))
    assert "cfr-key-" not in text and "ada@" not in text
    lines = [json.loads(line) for line in text.splitlines() if reply["id"] in line]
    assert [line["key"] for line in lines] == ["teller", "teller"]
    assert not (server.folder / "log/secrets").exists()
