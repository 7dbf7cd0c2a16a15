"""Routing with the real text embedder, and answering by heads, with no backbone's weights."""

import json

import pytest

from cfr_ray import Agent, DataError, InputError, SettingsError
from cfr_ray.cli.main import run
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from tests import browser, talk, tiny
from tests.talk import chat

SORRY = "I can't help with that."
URGENCY = "Say whether the bank customer's message is urgent."


@pytest.fixture(scope="module")
def learned(heads):
    return heads


@pytest.fixture
def agent(own_heads):
    return own_heads


def test_a_head_answers_with_a_confidence_and_needs_no_backbone(learned, tmp_path):
    sure = learned.ask("I have lost my debit card")
    assert (sure.answer, sure.expert, sure.via) == ("lost_card", "bank", "head")
    assert (
        learned.ask("I lost my card and my PIN number", expert="bank").confidence
        < sure.confidence
        < 1
    )
    assert learned.evaluate().matrix[-1] == [100, 100]
    learned.export(tmp_path / "out")
    assert Agent(home=tmp_path / "out").ask("I have lost my debit card") == sure
    (row,) = learned.predict([{"question": "what is my balance"}], route_only=True)
    assert (row["answer"], row["via"], row["confidence"]) == (None, "head", None)


@pytest.mark.parametrize("question", ["I want to speak to a human", "who won the world cup"])
def test_what_was_not_taught_gets_the_fallback(learned, question):
    for asked in (question, chat("what is my balance", "balance", question)):
        answer = learned.ask(asked)
        assert (answer.answer, answer.expert, answer.via) == (SORRY, None, "fallback")
        assert answer.confidence is None and answer.familiarity < 0


@pytest.mark.parametrize(
    ("turns", "answer"),
    [
        (["what is my balance", "balance", "how long do I boil eggs"], "cook_time"),
        (["how do I make pancakes", "recipe", "and I forgot my PIN"], "pin"),
        (["what is my balance", "balance", "and in euros?"], "balance"),
        (["what is my balance", "balance", "and in euros?", "balance", "why?"], "balance"),
        (
            ["I forgot my PIN", "pin", "calories in a banana", "calories", "what about two?"],
            "calories",
        ),
    ],
)
def test_the_last_turn_decides_unless_it_cannot_stand_alone(learned, turns, answer):
    assert learned.ask(chat(*turns)).answer == answer


def test_a_trained_system_prompt_selects_its_domain_and_no_other_changes_anything(agent, capsys):
    rows = talk.rows("bank", system=URGENCY)
    urgent = [row | {"answer": "yes" if row["answer"] == "lost_card" else "no"} for row in rows]
    released = agent.learn({"urgency": urgent}, overrides={"review.margin": 100})
    assert "overlaps" not in str(released.warnings)
    for system in (URGENCY, "Tell me if this message from a bank's customer is urgent"):
        assert agent.ask("my card was stolen", system=system).answer == "yes"
        stranger = agent.ask("how do I make pancakes", system=system)
        assert (stranger.scores["urgency"], stranger.answer) == (1, SORRY)
    plain = agent.ask("how do I make pancakes")
    for system in ("You are a helpful assistant.", "Answer briefly, and in French."):
        assert agent.ask("how do I make pancakes", system=system).scores == pytest.approx(
            plain.scores
        )
    run(["ask", "I forgot my PIN", "--system", URGENCY, "--json", "--home", str(agent.home)])
    assert json.loads(capsys.readouterr().out)["expert"] == "urgency"


def test_a_copy_and_a_tiny_domain_are_warned_of_and_the_tiny_one_takes_no_rows(agent):
    few = [{"question": "open a new account", "answer": "open"}] * 5
    few += [{"question": "close my account", "answer": "close"}] * 5
    released = agent.learn({"few": few})
    assert "few has only 2" in released.warnings[1] and "of bank" in released.warnings[1]
    rows = talk.rows("bank") + talk.rows("kitchen") + few
    routed = agent.predict(rows, route_only=True, release="challenger")
    assert [row["expert"] == "few" for row in routed] == [False] * 96 + [True] * 10
    assert "copy overlaps kitchen" in str(agent.learn({"copy": talk.rows("kitchen")}).warnings)


def test_one_domain_can_have_its_own_reject_rate(agent):
    assert agent.ask("can I get a mortgage").expert is None
    agent.reroute({"domains.bank.router.reject_rate": 0})
    assert agent.ask("can I get a mortgage").expert == "bank"
    assert agent.ask("which wine goes with fish").expert is None
    with pytest.raises(SettingsError, match="the domains here are"):
        agent.reroute({"domains.bnak.router.reject_rate": 0})


def test_a_head_extends_without_the_old_rows_and_learns_a_rare_answer(agent):
    more = [
        {"question": f"{o}what is the interest rate", "answer": "rate"} for o in talk.OPENINGS * 2
    ]
    more.append({"question": "hi", "answer": "zebra"})
    released = agent.learn({"bank": more}, extend=True, overrides={"train.corrections": 0})
    assert released.corrections is None and agent.ask("I forgot my PIN").confidence > 0.5
    assert "only one row, such as 'zebra'" in released.warnings[-1]
    answers = [agent.ask(q).answer for q in ("what is the interest rate", "I forgot my PIN", "hi")]
    assert answers == ["rate", "pin", "zebra"]


def test_a_head_takes_corrections_that_are_new_misrouted_or_turned_away(agent, capsys, tmp_path):
    wanted = {
        "move money to savings": "save up",
        "how fattening is pizza please": "transfer",
        "I want to speak to a human": "agent",
    }
    assert [agent.ask(question).expert for question in wanted] == ["bank", "kitchen", None]
    (file := tmp_path / "fixes.csv").write_text(
        "question,answer\n" + "".join(f"{q},{a}\n" for q, a in wanted.items())
    )
    flags = "--set", "review.margin=100", "--json", "--home", str(agent.home)
    run(["learn", f"bank={file}", "--extend", *flags])
    released = json.loads(capsys.readouterr().out)
    agent.evaluate(release="challenger", rows=tmp_path / "rows.jsonl")
    broken = sum(row["score"] < 1 for row in tiny.read_rows(tmp_path / "rows.jsonl"))
    assert released["corrections"] == {"given": 3, "fixed": 3, "broken": broken}
    assert released["warnings"] == []
    assert {question: agent.ask(question).answer for question in wanted} == wanted
    assert agent.ask("can I speak to a human please").expert == "bank"
    assert agent.ask("I forgot my PIN").confidence > 0.5
    assert agent.ask("how long does rice cook").answer == "cook_time"

    last = {"question": "I want to speak to a human", "answer": "chef"}
    assert agent.learn({"kitchen": [last]}, extend=True).corrections.fixed == 1
    agent.learn(
        {"kitchen": talk.rows("kitchen")[:9]}, extend=True, overrides={"train.corrections": 0}
    )
    agent.export(tmp_path / "out")
    assert Agent(home=tmp_path / "out").ask(last["question"]).expert == "kitchen"


def test_a_corrected_follow_up_leaves_its_question_and_other_follow_ups_alone(agent):
    asked = chat("what is my balance", "balance", "and in euros?")
    fix = {"messages": [*asked, {"role": "assistant", "content": "exchange"}]}
    assert agent.learn({"bank": [fix]}, extend=True).corrections.fixed == 1
    assert agent.ask(asked).answer == "exchange"
    assert agent.ask("what is my balance").answer == "balance"
    assert agent.ask(chat("calories in a banana", "calories", "and in euros?")).expert == "kitchen"


def test_corrections_that_contradict_each_other_are_named(agent):
    rows = [{"question": "is my pin safe", "answer": answer} for answer in ("pin", "lost_card")]
    released = agent.learn({"bank": rows}, extend=True)
    assert dict(released.corrections) == {"given": 2, "fixed": 1, "broken": 0}
    assert "1 of 2 corrections are not fixed: bank row" in released.warnings[-1]


def test_merged_heads_are_the_head_of_all_their_rows(agent, capsys):
    run(["merge", "--suggest", "--json", "--home", str(agent.home)])
    (pair,) = json.loads(capsys.readouterr().out)["pairs"]
    assert (pair["domains"], pair["obstacle"]) == (["bank", "kitchen"], None)
    merged = agent.merge("kitchen", "bank", into="home", data=[{"question": "unread"}])
    assert merged.promoted and merged.evaluation.matrix == [[100], [100]]
    assert "DATA is not read" in merged.warnings[0]
    answer = agent.ask("how do I make pancakes", expert="kitchen")
    assert (answer.answer, answer.expert) == ("recipe", "home") and answer.confidence > 0.5
    assert agent.ask("who won the world cup").expert is None


def test_rows_and_the_report_show_a_closed_sets_mistakes(agent, tmp_path):
    tests = [{"id": f"t{n}"} | row for n, row in enumerate(talk.rows("bank")[:24:4])]
    tests[0]["answer"] = "pin"
    data = {"bank": {"train": talk.rows("bank")[1:], "test": tests}}
    agent.learn(data, replace=True, overrides={"review.margin": 100})
    assert "the questions are left out" in agent.evaluate(rows=tmp_path / "r.jsonl").warnings[0]
    first = tiny.read_rows(tmp_path / "r.jsonl")[0]
    asked = agent.ask(tests[0]["question"])
    assert (first["id"], first["question"], first["score"]) == ("t0", None, 0)
    assert first["confidence"] == pytest.approx(asked.confidence, abs=1e-4)
    agent.report(tmp_path / "report.html")
    with browser.page_at((tmp_path / "report.html").as_uri()) as page:
        page.set_viewport_size({"width": 360, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert "bank: 1 of 6 wrong" in page.inner_text("#mistakes")
        cells = page.locator("#mistakes td").all_inner_texts()
        assert cells == ["id t0, bank/test row 1", "pin", "balance", "bank"]
        tables = page.locator("#answers details").first.locator("table")
        firsts = [each.locator("tr").nth(1).inner_text().split() for each in tables.all()]
    assert firsts == [["pin", "1", "0.0"], ["pin", "balance", "1"], ["0", "100.0", "83.3"]]


def test_what_cannot_work_is_refused(agent):
    with pytest.raises(DataError, match="a head needs from 2 to 5,000 different answers"):
        agent.learn({"free": [{"question": f"q{n}", "answer": "a"} for n in range(9)]})
    for embedder in (None, "another/model"):
        with pytest.raises(SettingsError, match=r"router\.text_embedder"):
            agent.reroute({"router.text_embedder": embedder})
    with pytest.raises(SettingsError, match="no prompt view"):
        agent.reroute({"router.kind": "ridge"})
    with pytest.raises(InputError, match=r"messages\.0\.role"):
        agent.ask([{"role": "robot", "content": "hi"}])
    router = Registry(Home(agent.home), "default").release("champion").manifest.settings.router
    assert len(router.text_embedder_revision) == 40
