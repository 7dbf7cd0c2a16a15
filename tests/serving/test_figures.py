"""What each task has taken over from the teacher: the counts, `/metrics` and the page."""

import random
import shutil

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.stand_in_teacher import StandInTeacher
from cfr_ray import Agent
from cfr_ray.data.location import Location
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.serving.figures import history as history_module
from cfr_ray.serving.figures.counts import LATEST, MAX_PERIODS, TaskCounts
from cfr_ray.serving.figures.history import TaskHistory
from tests import browser, talk, tiny
from tests.serving.local import serving

MARKUP = '<img src=x onerror=alert(1)>"\\\n<b>bold</b>'
DAY = 86400


@pytest.fixture
def folder(tmp_path):
    return LogFolder(Location.of(tmp_path / "log"))


def everything(history):
    return history.tasks(lambda name: True)


def test_an_answer_given_here_saves_the_mean_of_the_teachers_latest_tokens():
    task = TaskCounts()
    task.answered(0, "here", None)
    assert task.total.saved_prompt_tokens == 0

    for usage in [(9000, 900)] + [(10, 1), (30, 3)] * (LATEST // 2):
        task.answered(0, "teacher", usage)
    for outcome in ("here", "unsure", "here", "audit"):
        task.answered(0, outcome, None)
    assert (task.total.saved_prompt_tokens, task.total.saved_completion_tokens) == (40, 4)
    assert task.total.spent_prompt_tokens == 9000 + 20 * LATEST
    assert task.share_here == 2 / LATEST


def test_agreement_is_that_of_all_sure_answers_although_audits_lean_to_the_doubtful():
    history = TaskHistory(None, "default")
    # Of 100 doubtful answers 80 agree, and half are audited. All 900 others agree.
    for agreed, chance in [(True, 0.5)] * 40 + [(False, 0.5)] * 10 + [(True, 0.01)] * 9:
        history.audited("task", agreed, chance)
    assert everything(history)["task"].agreement == pytest.approx(0.98)


@pytest.mark.parametrize("days", [0.001, 0.5, 30, 400])
def test_the_periods_are_bounded_and_each_has_the_requests_of_its_own_time(days):
    chance, task = random.Random(0), TaskCounts()
    times = sorted(1.7e9 + chance.random() * days * DAY for _ in range(1500))
    for when in times:
        task.answered(when, "teacher", None)

    assert 10 < len(task.periods) <= MAX_PERIODS
    assert task.total.teacher == len(times)
    for began, counts in task.periods.items():
        assert counts.teacher == sum(began <= when < began + task.period_seconds for when in times)
    kept = sum(counts.teacher for counts in task.periods.values())
    assert kept == sum(when >= min(task.periods) for when in times)
    assert (kept == len(times)) == (days < MAX_PERIODS)


def test_counts_outlast_a_restart_and_two_servers_add_theirs_up(folder):
    first, second, other = (TaskHistory(folder, name) for name in ("shop", "shop", "other"))
    first.answered("a", "teacher", (10, 2))
    first.answered("a", "here")
    first.audited("a", agreed=True)
    second.answered("a", "teacher")
    other.answered("b", "teacher")
    for history in (first, second, other):
        history.close()

    (restarted := TaskHistory(folder, "shop")).close()
    [(name, task)] = everything(restarted).items()
    assert (name, task.total.teacher, task.total.saved_prompt_tokens) == ("a", 2, 10)
    assert (task.share_here, task.agreement) == (1 / 3, 1)
    assert sum(counts.teacher for counts in task.periods.values()) == 2


def test_a_file_that_cannot_be_read_is_reported_and_kept_and_no_count_is_lost(folder, tmp_path):
    (folder.root / "figures/shop.json").write(later := b'{"format": 2}')
    history = TaskHistory(folder, "shop")
    history.answered("a", "teacher")
    history.close()
    assert history.problems
    file = tmp_path / "log/figures/shop.json"
    assert file.read_bytes() == later

    file.unlink()
    history.save()
    assert not history.problems
    assert everything(history)["a"].total.teacher == 1
    assert file.exists()


def test_the_task_that_has_been_idle_longest_makes_room(monkeypatch):
    monkeypatch.setattr(history_module, "MAX_TASKS", 2)
    history = TaskHistory(None, "default")
    for name in "abac":
        history.answered(name, "teacher")
    assert [*everything(history)] == ["a", "c"]


@pytest.fixture(scope="module")
def empty(tmp_path_factory, chat_model):
    folder = tmp_path_factory.mktemp("empty")
    agent = Agent(home=folder / "home")
    agent.serve(config=tiny.write_config(folder, chat_model))  # It begins the agent, and no more.
    return agent


@pytest.fixture
def agent(empty, tmp_path):
    return Agent(home=shutil.copytree(empty.home, tmp_path / "home"))


@pytest.fixture
def teacher():
    with StandInTeacher(lambda body: "two words") as running:
        yield running


def task_samples(server, **options):
    """Return the tasks' metrics by name and labels."""
    families = text_string_to_metric_families(server.http.get("/metrics", **options).text)
    samples = (each for family in families for each in family.samples if "task" in each.labels)
    return {(each.name, *sorted(each.labels.values())): each.value for each in samples}


def test_metrics_go_on_after_a_restart_and_a_key_sees_only_its_tasks(agent, teacher, tmp_path):
    options = {"teacher": teacher.url, "log": str(tmp_path / "log")}
    with serving(agent, **options) as server:
        for task, stream in [("shop", False), ("shop", True), ("secret", False)]:
            body = {"model": task, "messages": talk.chat("one two three"), "stream": stream}
            server.http.post("/v1/chat/completions", json=body).raise_for_status()

    admin = agent.add_key("admin", scopes=["admin"]).key
    own = agent.add_key("own", scopes=["admin"], domains=["shop"]).key
    asker = agent.add_key("asker", scopes=["ask"]).key
    with serving(agent, **options) as server:
        server.takeover.history.answered("shop", "here")
        server.takeover.history.audited("shop", agreed=False)
        for key, tasks in [(admin, ["secret", "shop"]), (own, ["shop"])]:
            headers = {"Authorization": f"Bearer {key}"}
            listed = server.http.get("/v1/tasks", headers=headers).json()["data"]
            assert [task["id"] for task in listed] == tasks
            samples = task_samples(server, headers=headers)
            assert ("secret" in str(samples)) == (key == admin)
            assert samples["cfr_task_requests_total", "shop", "teacher"] == 2
            assert samples["cfr_task_teacher_tokens_total", "prompt", "shop"] == 6
            assert samples["cfr_task_saved_tokens_total", "completion", "shop"] == 2
            assert samples["cfr_task_share_here", "shop"] == pytest.approx(1 / 3)
            assert samples["cfr_task_agreement", "shop"] == 0
        headers = {"Authorization": f"Bearer {asker}"}
        assert server.http.get("/v1/tasks", headers=headers).status_code == 403
        assert server.http.get("/v1/tasks").status_code == 401


def test_the_page_chats_with_an_empty_agents_teacher_and_shows_each_task(agent, teacher, tmp_path):
    with (
        serving(agent, teacher=teacher.url, log=str(tmp_path / "log")) as server,
        browser.page_at(server.url) as page,
    ):
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        expect(page.locator("#tasks")).to_contain_text("No request has come yet.")
        page.wait_for_selector("#domains:not(:empty)")
        expect(page.locator("#begin")).to_be_hidden()

        page.uncheck("#compare")
        browser.ask(page, "hello")
        expect(page.locator("#expert")).to_have_text("Teacher: big")
        expect(page.locator("#answer")).to_have_text("two words")
        expect(page.locator("#route")).to_contain_text("handed to the teacher")
        page.click(".wrong")
        page.fill(".feedback textarea", "other words")
        page.press(".feedback textarea", "Enter")
        expect(page.locator(".feedback")).to_contain_text("Your correction is in the inbox.")
        said = tiny.read_rows(max((tmp_path / "log/feedback").iterdir()))[-1]
        assert (said["answer"], said.get("expert")) == ("other words", None)

        page.goto(f"{server.url}/inbox")
        page.get_by_role("button", name="Corrections").click()
        expect(page.locator("#served")).to_have_text("The teacher replied: two words")

        history = server.takeover.history
        history.answered(MARKUP, "audit", (90, 10))
        for agreed in (True, True, True, False):
            history.audited(MARKUP, agreed, 0.05)
        for _ in range(3):
            history.answered(MARKUP, "here")
        page.goto(server.url)
        card = page.locator(".task", has_text="bold")
        expect(card.locator("strong")).to_have_text(["75%", "75%", "300"])
        assert card.locator("h3").text_content() == MARKUP
        expect(card.locator("svg")).to_have_count(3)
        expect(page.locator("#tasks img, #tasks b")).to_have_count(0)
        expect(page.locator(".task", has_text="general")).to_contain_text("1 handed over")
        assert task_samples(server)["cfr_task_share_here", MARKUP] == 0.75
        assert not errors
