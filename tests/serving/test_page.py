from tests import browser, tiny
from tests.serving.conftest import KEY


def test_the_page_asks_for_the_key_and_shows_both_answers_and_the_scores(server):
    plain = server.agent.ask("what colour", tiny.png("blue"), expert="base").answer
    with browser.page_at(server.url) as page:
        browser.choose_image(page, tiny.png("blue"))
        page.fill("#question", "what colour")
        browser.ask(page)
        assert "API key" in page.inner_text("#error")
        page.fill("#key", KEY)
        browser.ask(page)
        assert page.is_hidden("#error")
        assert (page.inner_text("#expert"), page.inner_text("#answer")) == (
            "Expert: colour",
            "blue",
        )
        assert page.text_content("#base").strip() == plain
        assert page.locator("#scores .bar span:first-child").all_inner_texts()[0] == "colour"
