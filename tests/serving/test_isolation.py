"""No one request holds up the others."""

import io
import json
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from cfr_ray import InputError
from cfr_ray.cli.main import run
from cfr_ray.serving import uploads
from tests import tiny
from tests.processes import wait_until
from tests.serving.local import half_uploaded, serving
from tests.serving.test_clients import COLOUR, PIN, Intent, Parcel, chat, content
from tests.tiny import user


def test_heads_routes_and_health_answer_while_the_decoding_thread_is_held(api):
    entered, released = threading.Event(), threading.Event()

    def hold(*_):
        entered.set()
        released.wait(60)

    norm = api.replica._engine.engine.runner.model.decoder.norm
    with ThreadPoolExecutor() as pool, norm.register_forward_pre_hook(hold):
        generating = pool.submit(chat, api)
        try:
            assert entered.wait(60)
            assert content(chat(api, model="auto", messages=PIN)) == "pin"
            assert (
                api.http.post("/v1/route", json={"messages": COLOUR}).json()["expert"] == "colour"
            )
            assert api.http.get("/health").json()["status"] == "ok"
            assert not generating.done()
        finally:
            released.set()
    assert generating.result()


def test_a_thin_image_and_a_body_of_empty_lists_are_refused(api):
    Image.new("1", (1_000_000, 1)).save(thin := io.BytesIO(), "PNG")
    response = api.http.post("/v1/chat/completions", json={"messages": user("q", thin.getvalue())})
    assert (response.status_code, "image too thin" in response.text) == (400, True)
    body = json.dumps({"messages": PIN})[:-1] + ', "metadata": [' + "[]," * 10**6 + "[]]}"
    response = api.http.post(
        "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
    )
    assert (response.status_code, "commas and opening brackets" in response.text) == (413, True)


def test_a_stalled_upload_gets_408_and_its_connection_is_closed(trained):
    with serving(trained, body_seconds=0.05) as server, half_uploaded(server.port) as connection:
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 408")


def test_too_many_uploads_get_429_until_one_ends(api, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UPLOADS", 1)
    # Whichever the server reads first takes the place. The other's refusal shows that it has.
    with half_uploaded(api.port) as one, half_uploaded(api.port) as other:
        (refused,), _, _ = select.select([one, other], [], [], 60)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert api.http.post("/v1/route", json={}).status_code == 429
        assert api.http.get("/v1/models").status_code == 200
    wait_until(lambda: api.http.post("/v1/route", json={}).status_code == 400)


def test_ask_and_predict_take_a_schema(embedded, tmp_path, capsys):
    (schema := tmp_path / "schema.json").write_text(json.dumps(Parcel.model_json_schema()))
    (rows := tmp_path / "rows.csv").write_text("question\nI forgot my PIN\nwhat is my balance\n")
    shared = ["--schema", str(schema), "--home", str(embedded.home), "--json"]
    assert run(["ask", "say", "--expert", "base", *shared]) == 0
    assert Parcel.model_validate_json(json.loads(capsys.readouterr().out)["answer"])
    assert run(["predict", str(rows), "--out", str(tmp_path / "out.jsonl"), *shared]) == 0
    assert json.loads(capsys.readouterr().out)["warnings"] == ["2 of the answers have `warnings`."]
    assert all(
        Parcel.model_validate_json(r["answer"]) for r in tiny.read_rows(tmp_path / "out.jsonl")
    )
    wrapped = {"type": "json_schema", "json_schema": {"schema": Intent.model_json_schema()}}
    for given in (Intent, wrapped):
        assert embedded.ask("I forgot my PIN", schema=given).answer == '{"intent": "pin"}'
    for text, message in [
        ("{", "not valid JSON"),
        ("[]", "is an object"),
        ('{"type": 1}', "enforced"),
    ]:
        schema.write_text(text)
        with pytest.raises(InputError, match=f"schema.json: .*{message}"):
            embedded.ask("say", schema=schema)
