"""The page in Chromium: once against `cfr serve`, and otherwise against scripted replies."""

import asyncio
import base64
import io
import json
import random
import socket
import threading
from dataclasses import dataclass, field
from urllib.parse import urljoin

import httpx2 as httpx
import pytest
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse
from PIL import Image
from playwright.sync_api import expect

from cfr_ray.serving import playground
from tests import browser, tiny
from tests.browser import ask, choose_files, choose_image
from tests.processes import wait_until
from tests.serving.conftest import KEY

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CFR = {
    "release": 2,
    "expert": "colour",
    "scores": {"bins": 0.03, "colour": 0.97},
    "familiarity": 6.02,
    "via": "lora",
    "confidence": 0.84,
}


@dataclass
class Script:
    """What the stand-in server does, and the bodies that it was sent."""

    method: str = "lora"
    key: str | None = None
    domains: tuple = ("bins", "colour")
    takes: dict = field(default_factory=dict)
    text: str = "blue"
    cfr: dict = field(default_factory=dict)
    ending: str = "stop"
    """A finish reason, or `error`, `close` or `wait`."""
    refusals: dict = field(default_factory=dict)
    """By model, the message of a 400."""
    bodies: list = field(default_factory=list)

    def messages(self, model="auto"):
        return [body for body in self.bodies if body["model"] == model][-1]["messages"]

    async def events(self, model, number):
        def event(text, ending):
            choices = [{"delta": {"content": text}, "finish_reason": ending}]
            chunk = {"id": f"{model}-{number}", "choices": choices, "cfr": CFR | self.cfr}
            return f"data: {json.dumps(chunk)}\n\n"

        first = event("a plain answer" if model == "base" else self.text, None)
        for part in (": a comment\n\n", first[:20], first[20:]):
            yield part
        if self.ending == "wait":
            await asyncio.Event().wait()
        elif self.ending == "error":
            yield f"data: {json.dumps({'error': {'message': 'The replica stopped.'}})}\n\n"
        elif self.ending != "close":
            yield f"{event('', self.ending)}data: [DONE]\n\n"


def stand_in_app():
    app = FastAPI()
    app.include_router(playground.router)

    def refusal(status, message):
        return JSONResponse({"error": {"message": message}}, status)

    @app.get("/health")
    async def health():
        script = app.state.script
        return {"status": "ok", "release": (CFR | script.cfr)["release"], "method": script.method}

    @app.api_route("/v1/{path:path}", methods=["GET", "POST"])
    async def api(path: str, request: Request):
        script = app.state.script
        if script.key and request.headers.get("authorization") != f"Bearer {script.key}":
            return refusal(401, "Send the key.")
        if path == "models":
            merged = {"id": "old", "merged_into": "bins"}
            names = ("auto", "base", *script.domains)
            return {"data": [*({"id": n, "takes": script.takes.get(n)} for n in names), merged]}
        if path == "learning":
            return JSONResponse({"error": {"message": "Off.", "code": "learning_is_off"}}, 400)
        script.bodies.append(body := await request.json())
        if message := script.refusals.get(body["model"]):
            return refusal(400, message)
        if path == "classify":
            labels = [{"label": MARKUP, "probability": 0.7}, {"label": "red", "probability": 0.3}]
            return {"labels": labels, "cfr": CFR | script.cfr}
        number = sum(each["model"] == body["model"] for each in script.bodies)
        return StreamingResponse(script.events(body["model"], number))

    return app


@pytest.fixture(scope="module")
def stand_in():
    """Under a prefix, so that a URL in the page that is not relative fails."""
    app, root = stand_in_app(), FastAPI()
    root.mount("/prefix", app)
    server = uvicorn.Server(uvicorn.Config(root, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started, pause=0.01)
        app.state.url = f"http://127.0.0.1:{listener.getsockname()[1]}/prefix/"
        yield app.state
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def shared_tab():
    with browser.chromium() as chromium:
        yield browser.new_page(chromium)


@pytest.fixture
def tab(shared_tab):
    """Fails a test in which a script throws, or the page breaks its Content-Security-Policy."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda line: "Content Security" in line.text and problems.append(line.text),
    }
    for event, listener in listeners.items():
        shared_tab.on(event, listener)
    yield shared_tab
    # A page stores its chat as it is left, so clear the tab from a document with no script.
    shared_tab.unroute_all()
    if shared_tab.url.startswith("http"):
        shared_tab.goto(urljoin(shared_tab.url, "playground/page.css"))
        shared_tab.evaluate("sessionStorage.clear()")
    for event, listener in listeners.items():
        shared_tab.remove_listener(event, listener)
    assert not problems


@pytest.fixture
def visit(tab, stand_in):
    def open_with(**fields):
        stand_in.script = Script(**fields)
        browser.open_playground(tab, stand_in.url)
        return tab, stand_in.script

    return open_with


def encoded(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_a_chat_with_the_real_server(server, tab):
    plain = server.agent.ask("what colour", tiny.png("blue"), expert="base").answer
    browser.open_playground(tab, server.url)
    choose_image(tab, tiny.png("blue"))
    ask(tab, "what colour")
    assert "needs an API key" in tab.inner_text("#error")
    tab.fill("#key", KEY)
    ask(tab)
    assert tab.is_hidden("#error")
    takes = "(takes an image and text)"
    assert tab.inner_text("#domains") == f"Known domains: bins {takes}, colour {takes}"
    assert (tab.inner_text("#expert"), tab.inner_text("#answer")) == ("Expert: colour", "blue")
    assert tab.text_content("#base").strip() == plain
    assert tab.locator("#scores .bar span").first.inner_text() == "colour"
    assert tab.get_attribute("#routed", "data-reply-id").startswith("chatcmpl-")

    tab.select_option("#model", "bins")
    tab.uncheck("#compare")
    choose_image(tab, encoded(tiny.picture("red", 0), "TIFF"), "scan.tif")
    ask(tab, "which bin is this")
    assert tab.inner_text("#expert") == "Expert: bins" and tab.is_hidden("#error")


def test_only_the_pages_own_files_are_served_and_no_inline_script_may_run(stand_in):
    with httpx.Client(base_url=stand_in.url) as client:
        policy = client.get("").headers["Content-Security-Policy"]
        assert "script-src 'self';" in policy and "unsafe" not in policy
        for name in ("__init__.py", "page.html", "missing.js"):
            assert client.get(f"playground/{name}").status_code == 404


def test_a_chat_sends_the_system_prompt_the_earlier_turns_and_every_image(visit):
    page, script = visit()
    red, green, blue = (tiny.png(colour) for colour in ("red", "green", "blue"))
    page.click("summary")
    page.fill("#system", "Be brief.")
    choose_files(page, {"red.png": red, "green.png": green, "blue.png": blue})
    page.click("[aria-label='Remove green.png']")
    ask(page, "what colour")
    page.fill("#question", "and now?")
    page.press("#question", "Enter")
    expect(page.locator("#plain")).to_have_attribute("data-reply-id", "base-2")
    system, first, answer, second = script.messages()
    assert system == {"role": "system", "content": "Be brief."}
    assert (images_in(first), first["content"][-1]["text"]) == ([red, blue], "what colour")
    assert answer == {"role": "assistant", "content": "blue"}
    assert second["content"] == [{"type": "text", "text": "and now?"}]
    assert script.messages("base") == script.messages()
    assert page.locator(".routed").first.get_attribute("data-reply-id") == "auto-1"

    page.click("#new")
    ask(page, "again")
    assert len(script.messages()) == 2 and page.locator(".turn").count() == 1


def test_the_domains_are_shown_first_can_be_chosen_and_follow_the_release(visit):
    page, script = visit(cfr={"expert": "bins"})
    assert page.inner_text("#domains") == "Known domains: bins, colour"
    page.select_option("#model", "bins")
    page.uncheck("#compare")
    script.domains, script.cfr["release"] = ("bins", "new"), 3
    ask(page, "what colour")
    assert [body["model"] for body in script.bodies] == ["bins"] and page.is_hidden("#plain")
    assert "You chose bins. The router would have chosen colour." in page.inner_text("#route")
    expect(page.locator("#domains")).to_have_text("Known domains: bins, new")
    assert (page.input_value("#model"), page.inner_text("#release")) == ("bins", "Release 3")


def test_the_chat_and_the_key_outlast_a_reload_and_earlier_turns_keep_their_confidence(visit):
    page, script = visit(key="right", takes={"bins": ["text"], "colour": ["image", "text"]})
    page.fill("#key", "right")
    choose_image(page, red := tiny.png("red"))
    ask(page, MARKUP)
    script.cfr = {"confidence": 0.31}
    page.select_option("#model", "bins")
    ask(page, "second")
    page.fill("#question", "half a thou")

    page.reload()
    known = "Known domains: bins (takes text), colour (takes an image and text)"
    expect(page.locator("#domains")).to_have_text(known)
    assert page.locator(".asked p").all_inner_texts() == [MARKUP, "second"]
    assert "with 31% confidence" in page.inner_text("#route")
    assert (page.input_value("#question"), page.input_value("#model")) == ("half a thou", "bins")
    ask(page, "third")
    first, *rest = script.messages("bins")
    assert images_in(first) == [red] and len(rest) == 4
    shown = page.locator(".confidence:visible").all_inner_texts()
    assert shown == ["84% confidence", "31% confidence"]

    page.click("#new")
    page.reload()
    expect(page.locator("#domains")).to_have_text(known)
    assert page.locator(".turn").count() == 0
    assert page.evaluate("localStorage.length") == 0 and not page.context.cookies()


def test_an_image_that_the_tab_has_no_room_for_is_marked_after_a_reload(visit):
    page, script = visit()
    page.uncheck("#compare")
    noise = Image.frombytes("RGB", (1000, 1000), random.Random(0).randbytes(3_000_000))
    choose_files(page, dict.fromkeys(["a.bmp", "b.bmp"], encoded(noise, "BMP")))
    ask(page, "first")
    page.reload()
    assert "Too large to keep" in page.inner_text(".asked li[title='a.bmp']")
    ask(page, "second")
    assert len(images_in(script.messages()[0])) == 1


def test_the_route_is_told_in_words(visit):
    page, script = visit()
    unfamiliar = {"expert": None, "familiarity": -0.2, "via": "base", "confidence": None}
    for script.cfr, words, figures in [
        ({}, "Its LoRA answered, with 84% confidence", ["97%", "3%"]),
        ({"scores": {"bins": 0.45, "colour": 0.55}}, "close call with bins", ["55%", "45%"]),
        (
            {"scores": {"bins": -0.1, "colour": 1.2}, "confidence": None},
            "no est",
            ["1.20", "-0.10"],
        ),
        (unfamiliar, "unlike what any domain was taught", []),
    ]:
        ask(page, "what colour")
        assert words in page.inner_text("#route")
        assert page.locator("#scores .bar :last-child").all_inner_texts() == figures
    assert page.inner_text("#expert") == "No expert: the plain backbone"
    assert "6.02" not in page.inner_text("body")


def test_a_new_image_or_an_error_clears_the_results_and_keeps_the_chat(visit):
    page, script = visit()
    results = page.locator("#expert, #answer, .route:visible, .plain:visible")
    ask(page, "first")
    assert results.count() == 4
    choose_image(page, tiny.png())
    assert results.count() == 0
    ask(page, "second")
    script.refusals = {"auto": "image too wide: image 2 is 9000 by 1."}
    choose_image(page, tiny.png())
    ask(page, "third")
    assert page.inner_text("#error") == "Image too wide: image 2 is 9000 by 1."
    assert results.count() == 0
    assert page.locator(".asked p").all_inner_texts() == ["first", "second"]
    assert (page.input_value("#question"), page.locator("#preview li").count()) == ("third", 1)

    script.refusals = {"base": "No backbone is loaded."}
    ask(page)
    assert page.is_hidden("#error") and page.inner_text("#answer") == "blue"
    assert page.inner_text("#plain .mark") == "No backbone is loaded."


def test_an_answer_that_was_cut_short_is_marked(visit):
    page, script = visit(ending="length")
    ask(page, "first")
    assert "limit" in page.inner_text("#routed .mark")
    for script.ending, message in [("error", "The replica stopped."), ("close", "was lost")]:
        ask(page, "second")
        assert message in page.inner_text("#error") and page.inner_text("#answer") == "blue"
        assert page.inner_text("#routed .mark") == "Cut short by an error."

    script.ending = "wait"
    page.click("#ask")
    expect(page.locator("#answer")).to_have_text("blue")
    page.click("#stop")
    page.wait_for_selector("#ask:enabled")
    assert "you stopped it" in page.inner_text("#routed .mark") and page.is_hidden("#error")
    assert len(script.messages()) == 3  # The turns that failed were not sent as earlier ones.


def test_a_missing_refused_or_curly_key_each_have_a_message(visit):
    page, _ = visit(key="right")
    assert "needs an API key" in page.inner_text("#domains")
    for key, message in [("wrong", "refused this API key"), ("“right”", "a curly quote")]:
        page.fill("#key", key)
        ask(page, "what colour")
        assert message in page.inner_text("#error")
    page.fill("#key", " right ")
    expect(page.locator("#domains")).to_have_text("Known domains: bins, colour")


def test_a_missing_question_and_a_server_that_has_gone_each_have_a_message(visit):
    page, script = visit()
    ask(page, "  ")
    assert (page.inner_text("#error"), script.bodies) == ("Type a question first.", [])
    for reply in (lambda route: route.abort(), lambda route: route.fulfill(status=502, body="<p>")):
        page.route("**/v1/**", reply)
        ask(page, "what colour")
        assert page.inner_text("#error").startswith("The server cannot be reached.")


def test_a_large_image_is_shrunk_unless_the_browser_cannot_read_it_in_full(visit, tmp_path):
    page, script = visit()
    as_they_are = {
        "scan.tif": encoded(tiny.picture("red", 0), "TIFF"),
        "scan": bytes(128) + b"DICM" + bytes(8),
        "deep.png": encoded(Image.new("I;16", (8, 8), 900), "PNG") + bytes(4 * 2**20),
    }
    large = encoded(Image.new("1", (6000, 3000)), "PNG")
    files = {"notes.png": b"BMI is not an image", **as_they_are, "large.png": large}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    page.set_input_files("#file", [tmp_path / name for name in files])
    expect(page.locator("#error")).to_contain_text("notes.png is not an image")
    assert "large.png was shrunk from 6000 × 3000 to 2828 × 1414" in page.inner_text("#notice")
    placeholders = page.locator("#preview .placeholder").all_inner_texts()
    assert [text.split()[0] for text in placeholders] == ["TIFF", "DICOM"]
    page.uncheck("#compare")
    ask(page, "what are these")
    *unchanged, shrunk = images_in(script.messages()[0])
    assert unchanged == list(as_they_are.values())
    assert Image.open(io.BytesIO(shrunk)).size == (2828, 1414)


def test_images_that_are_too_large_to_send_have_a_message(visit, tmp_path):
    page, _ = visit()
    (scan := tmp_path / "scan.tif").write_bytes(b"II*\0".ljust(27_000_000, b"\0"))
    page.set_input_files("#file", scan)
    expect(page.locator("#error")).to_contain_text("scan.tif is 27 MB")
    page.route("**/v1/**", lambda route: route.fulfill(status=413))
    ask(page, "what is this")
    assert page.inner_text("#error").startswith("The images are too large to send together.")


def test_text_stays_text_and_fits_a_phone(visit):
    text = MARKUP + "w" * 200
    cfr = {"expert": text, "scores": {text: 1.0}, "warnings": [text]}
    page, _ = visit(domains=(text,), text=text, cfr=cfr)
    ask(page, text)
    for selector in (".asked p", "#answer", "#routed .warnings", "#scores span"):
        assert page.locator(selector).first.inner_text() == text
    assert page.locator("img, b").count() == 0
    size = page.viewport_size
    page.set_viewport_size({"width": 320, "height": 640})
    width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size(size)
    assert width == 320


def test_a_classifier_takes_one_image_and_no_question(visit):
    page, script = visit(method="lear")
    assert page.is_hidden("#question")
    ask(page)
    assert page.inner_text("#error") == "Choose an image first."
    choose_image(page, tiny.png("red"))
    ask(page)
    assert page.inner_text("#answer") == MARKUP and page.locator("#labels .bar").count() == 2
    choose_image(page, tiny.png("blue"), "blue.png")
    assert (page.locator(".turn").count(), page.locator("#preview li").count()) == (0, 1)
    page.select_option("#model", "bins")
    ask(page)
    assert script.bodies[-1] == {"model": "bins", "image": tiny.data_uri(tiny.png("blue"))}
