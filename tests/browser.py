"""Driving a page in Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

WAIT_MS = 180_000
expect.set_options(timeout=WAIT_MS)

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-sync",
    "--disable-quic",
]


@contextmanager
def chromium():
    """Share it within a module at most. While it is open, Playwright keeps an event loop running
    in this thread, and `asyncio.run` and Ray Serve's blocking calls refuse to work."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


def new_page(browser):
    (page := browser.new_page()).set_default_timeout(WAIT_MS)
    return page


@contextmanager
def page_at(url):
    with chromium() as browser:
        page = new_page(browser)
        page.goto(url)
        yield page


def open_playground(page, url):
    page.goto(url)
    page.wait_for_selector("#domains:not(:empty)")


def choose_files(page, files):
    """`files` maps names to bytes. The browser is told nothing of their types."""
    kind = "application/octet-stream"
    page.set_input_files(
        "#file", [{"name": name, "mimeType": kind, "buffer": data} for name, data in files.items()]
    )


def choose_image(page, data, name="a.png"):
    choose_files(page, {name: data})
    page.wait_for_selector(f"#preview li[title='{name}']")


def ask(page, question=None):
    if question is not None:
        page.fill("#question", question)
    page.click("#ask")
    page.wait_for_selector("#ask:enabled")
