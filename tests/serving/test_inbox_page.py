"""The inbox page and the chat's feedback, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect

from tests import browser, talk, tiny
from tests.serving.conftest import KEY, SORRY
from tests.serving.local import serving
from tests.serving.test_inbox import EGGS, PIN, ask, tell


@pytest.fixture(scope="module")
def running(embedded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviewed") / "log"
    with serving(embedded, KEY, log=str(folder), poll_seconds=3600) as server:
        server.folder = folder
        yield server


@pytest.fixture(scope="module")
def chromium(running):
    with browser.chromium() as launched:
        yield launched


@pytest.fixture
def logged(running):
    """With an empty log."""
    running.log.writer.flush(20)
    shutil.rmtree(running.folder, ignore_errors=True)
    running.log.writer.folder.create()
    return running


@pytest.fixture
def page(chromium):
    page, errors = browser.new_page(chromium), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: dialog.accept())
    yield page
    page.close()
    assert not errors


def open_inbox(page, logged):
    page.goto(f"{logged.url}/inbox")
    page.fill("#key", KEY)
    page.wait_for_selector("#inbox")
    page.keyboard.press("Enter")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def stored(logged):
    """Return the feedback that the server has, by question."""
    lists = logged.http.get("/v1/inbox").json()["lists"].values()
    items = (item for own in lists for item in own if item["feedback"])
    return {item["turns"][-1]["parts"][-1]: item["feedback"] for item in items}


def test_a_group_is_labelled_and_stays_so_after_a_reload(logged, page):
    markup = "<b>how</b> long do I boil eggs<img src=x>"
    for text in [*EGGS[:4], markup]:
        ask(logged, text)
    open_inbox(page, logged)
    place = page.locator("#place")
    expect(place).to_have_text("boil, eggs, long: 1 of 5")
    expect(page.locator("#served")).to_contain_text(SORRY)
    page.keyboard.type("cook_time")
    shown = []
    for key in ("Control+Enter", "Enter", "Enter", "Enter", "Control+Enter"):
        shown.append(page.inner_text("#conversation").strip())
        press(page, key)
    assert markup in shown
    expect(page.locator("#lists")).to_contain_text("Marked right · 1")
    label = {"answer": "cook_time", "expert": "base"}
    assert stored(logged) == dict(zip(shown, [*[label] * 4, {"good": True}], strict=True))

    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    # Four are too few for a group.
    expect(place).to_have_text("In no group: 1 of 4 · saved")
    expect(page.locator("#answer")).to_have_value("cook_time")
    expect(page.locator("#to-learn pre")).to_contain_text(f"cfr inbox {logged.folder} --out")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.click("#undo")
    expect(page.locator("#lists")).to_contain_text("boil, eggs, long · 5")
    expect(page.locator("#conversation")).to_have_text(shown[-1])
    assert shown[-1] not in stored(logged)


def test_no_key_approves_a_reply_or_drops_typed_text(logged, page):
    tell(logged, ask(logged, {"messages": tiny.user("what colour", tiny.png())}), good=False)
    long = talk.chat(*["a\nb"] * 10, PIN + "\n" * 30 + "please")
    tell(logged, ask(logged, {"messages": long}, model="bank"), good=False)
    before = stored(logged)
    open_inbox(page, logged)
    press(page, "Enter")
    expect(page.locator("#error")).to_contain_text("Type the right answer")
    if not page.is_visible("#earlier"):
        press(page, "ArrowDown")
    expect(page.locator("#earlier summary")).to_have_text("10 earlier messages")
    assert page.inner_text("#conversation").split()[:3] == ["user", "I", "forgot"]
    assert page.evaluate("document.getElementById('conversation').scrollTop") == 0

    page.keyboard.type("card")
    press(page, "ArrowRight", "ArrowDown", "ArrowUp", "PageDown", "PageUp")
    page.reload()
    expect(page.locator("#answer")).to_have_value("card")
    expect(page.locator("#place")).to_contain_text("typed, not saved yet")
    expect(page.locator("#right")).to_be_disabled()
    assert stored(logged) == before

    press(page, "Enter", "Control+z")
    expect(page.locator("#answer")).to_have_value("card")
    expect(page.locator("#place")).to_contain_text("typed, not saved yet")
    assert stored(logged) == before


def test_every_save_that_fails_is_reported_and_can_be_sent_again(logged, page):
    open_inbox(page, logged)
    for text in EGGS:
        ask(logged, text)
    page.click("#refresh")
    page.click("#answer")  # The page leaves its empty list for the new group.
    page.route("**/v1/feedback", lambda route: route.abort())
    for label in "abc":
        press(page, label, "Enter")
    expect(page.locator("#failures li")).to_have_count(3)
    page.reload()
    expect(page.locator("#failures li")).to_have_count(3)
    assert not stored(logged)
    page.unroute("**/v1/feedback")
    page.click("#resend")
    expect(page.locator("#to-learn pre")).to_contain_text("cfr learn boil_eggs=")
    expect(page.locator("#failures")).to_be_hidden()
    assert sorted(said["answer"] for said in stored(logged).values()) == [*"abc"]


def test_a_correction_from_the_chat_is_in_the_inbox_and_can_be_undone(logged, page):
    stray, status = "who won the war", page.locator(".feedback [role=status]")
    page.goto(logged.url)
    page.fill("#key", KEY)
    page.uncheck("#compare")
    browser.ask(page, stray)
    page.click(".wrong")
    page.keyboard.type("history\n")
    expect(status).to_contain_text("in the inbox")
    page.click("#logged a")
    expect(page.locator("#place")).to_have_text("In no group: 1 of 1 · saved")
    expect(page.locator("#answer")).to_have_value("history")

    page.goto(logged.url)
    page.click(".feedback .undo")
    expect(status).to_contain_text("What would be right?")
    assert stored(logged) == {stray: {"good": False}}
    page.click(".feedback .undo")
    expect(page.locator(".feedback .undo")).to_be_hidden()
    assert not stored(logged)
