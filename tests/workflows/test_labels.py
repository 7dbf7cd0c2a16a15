"""Domains of labels: rare ones, several to a row, and knowing when not to answer."""

from itertools import combinations, product

import pytest
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from cfr_ray import Agent, DataError
from cfr_ray.config.settings import MULTILINGUAL_EMBEDDER
from cfr_ray.workflows.learn.language import is_foreign
from tests import talk, tiny

REFUSAL = "I can't help with that."
GERMAN = {
    "saldo": ["Wie hoch ist mein Kontostand", "Wieviel Geld habe ich noch", "Zeige mein Guthaben"],
    "karte": ["Ich habe meine Karte verloren", "Meine Karte wurde gestohlen", "Karte sperren"],
}


def written(folder, **splits):
    folder.mkdir()
    for name, rows in splits.items():
        tiny.write_rows(folder / f"{name}.jsonl", rows)
    return folder


def strangers(openings):
    pairs = product(openings, talk.STRANGERS)
    return [{"question": opening + question, "answer": "NONE"} for opening, question in pairs]


def test_auto_trains_nothing_for_a_good_head_says_why_and_learns_a_label_of_one_row(own_heads):
    own_heads.forget("bank")
    rows = [*talk.rows("bank"), {"question": "close my account for good", "answer": "close"}]
    done = own_heads.learn({"bank": rows}, overrides={"expert.kind": "auto", "data.holdout": 0})
    assert "none was trained" in done.why["bank"]  # The backbone has no weights to train.
    assert "bank: 1 answer has only one row, such as 'close'" in "".join(done.warnings)
    assert own_heads.ask("please close my account", release="challenger").answer == "close"


def test_alternatives_start_with_the_answer_and_its_confidence(heads):
    answer = heads.ask("I lost the PIN of my card", force=True)
    labels, chances = zip(*((a.label, a.probability) for a in answer.alternatives), strict=True)
    assert (labels[0], chances[0]) == (answer.answer, answer.confidence)
    assert set(labels[:2]) == {"pin", "lost_card"} and len(labels) == 4
    assert list(chances) == sorted(chances, reverse=True) and sum(chances) <= 1


def test_out_of_scope_rows_teach_what_to_refuse_and_a_right_refusal_scores(own_heads, tmp_path):
    own_heads.reroute({"router.reject_rate": 0.001})
    own_heads.forget("bank")
    test = [*talk.rows("bank")[::6], *strangers(["tell me, "])]
    folder = written(
        tmp_path / "bank", train=talk.rows("bank") + strangers(["", "hello, "]), test=test
    )
    done = own_heads.learn(folder, overrides={"data.none": "none"})
    found = done.evaluation
    assert (found.in_scope_accuracy, found.out_of_scope_recall) == ({"bank": 100}, {"bank": 100})
    assert (found.matrix[-1][-1], found.routing["bank"]) == (100, 100)
    answer = own_heads.ask("so, can I get a mortgage", expert="bank")
    assert (answer.answer, answer.expert, answer.via) == (REFUSAL, None, "fallback")
    assert own_heads.ask("can I get a mortgage", force=True).answer in talk.INTENTS["bank"]
    # Later calls remember the word.
    again = own_heads.evaluate(folder)
    assert again.out_of_scope_recall == {"bank": 100} and again.limits["bank"][0].accuracy == 100
    assert own_heads.predict(folder, tmp_path / "out.jsonl").accuracy == 100
    fix = [{"question": "what is my balance now", "answer": "None"}]
    assert own_heads.ask(fix[0]["question"]).answer == "balance"
    assert own_heads.learn({"bank": fix}, extend=True).corrections.fixed == 1
    assert own_heads.ask(fix[0]["question"]).answer == REFUSAL


def test_check_names_test_answers_that_training_lacks_and_its_advice_settles_that(tmp_path):
    folder = written(tmp_path / "bank", train=talk.rows("bank"), test=strangers([""]))
    agent = Agent(home=tmp_path / "home")
    (warning,) = agent.check(folder).warnings
    assert "6 of 6 test rows have an answer that never occurs" in warning
    assert warning.endswith("--set data.none=NONE to say so.")
    assert agent.check(folder, overrides={"data.none": "NONE"}).warnings == []
    assert (
        "no row has the answer 'oos'"
        in agent.check(folder, overrides={"data.none": "oos"}).warnings[-1]
    )


def test_min_confidence_refuses_what_evaluate_said_that_it_would(own_heads):
    question, limits = "I lost the PIN of my card", own_heads.evaluate().limits["bank"]
    sure = own_heads.ask(question).confidence
    refused = own_heads.ask(question, min_confidence=sure + 0.01)
    assert (refused.answer, refused.expert, refused.confidence) == (REFUSAL, None, None)
    assert "min_confidence" in refused.warnings[0] and refused.alternatives
    assert own_heads.ask(question, min_confidence=sure).expert == "bank"
    limit = limits[-1]
    done = own_heads.reroute({"domains.bank.router.min_confidence": limit.min_confidence})
    assert done.promoted and done.evaluation.turned_away["bank"] == pytest.approx(
        100 - limit.answered
    )
    assert own_heads.evaluate().limits["bank"] == limits
    assert own_heads.ask(question).expert is None
    assert own_heads.ask(question, min_confidence=0).expert == "bank"
    assert own_heads.ask("how do I make pancakes").answer == "recipe"
    assert own_heads.reroute({"router.min_confidence": 1}).failed_review


def test_rows_with_several_labels_get_several_and_are_scored_by_f1(own_heads, tmp_path):
    intents = talk.INTENTS["bank"]
    rows = [{"question": row["question"], "labels": [row["answer"]]} for row in talk.rows("bank")]
    for first, second in combinations(intents, 2):
        rows += [
            {"question": f"{one} and {other}", "labels": [second, first]}
            for one, other in product(intents[first], intents[second])
        ]
    own_heads.forget("bank")
    test = [*rows[::5], {"question": "I forgot my PIN", "labels": "pin; balance"}]
    folder = written(tmp_path / "bank", train=[r for r in rows if r not in test], test=test)
    done = own_heads.learn(folder, overrides={"data.lists": "labels"})
    answer = own_heads.ask("my card was stolen and also what is my balance")
    assert answer.answer == "balance, lost_card"
    assert [each.probability > 0.5 for each in answer.alternatives] == [True, True, False, False]
    own_heads.evaluate(rows=tmp_path / "rows.jsonl")
    lines = [row for row in tiny.read_rows(tmp_path / "rows.jsonl") if row["domain"] == "bank"]
    encode = MultiLabelBinarizer().fit([[*intents, REFUSAL]]).transform
    wanted, given = ([row[key].split(", ") for row in lines] for key in ("reference", "answer"))
    expected = 100 * f1_score(encode(wanted), encode(given), average="samples")
    assert 85 < expected < 100 and done.evaluation.matrix[-1][-1] == pytest.approx(expected)
    own_heads.relabel("bank", "balance=", "lost_card=card")
    assert own_heads.ask("my card was stolen and also what is my balance").answer == "card"


def test_a_domain_that_overlaps_on_purpose_answers_only_by_name(own_heads):
    twin = {"twin": [row | {"answer": row["answer"][::-1]} for row in talk.rows("bank")]}
    held = own_heads.learn(twin, overrides={"data.holdout": 0.2})
    assert "cfr reroute --set domains.twin.router.by_name=true" in "".join(held.warnings)
    done = own_heads.reroute({"domains.twin.router.by_name": True})
    assert done.promoted and set(done.evaluation.routing.values()) == {100}
    answer = own_heads.ask("I forgot my PIN")
    assert (answer.answer, set(answer.scores)) == ("pin", {"bank", "kitchen"})
    assert answer.scores["bank"] > 0.99
    assert own_heads.ask("I forgot my PIN", expert="twin").answer == "nip"
    assert own_heads.ask("how do I make pancakes", expert="twin").answer == REFUSAL
    fix = [{"question": "what is my balance", "answer": "nip"}]
    assert own_heads.learn({"twin": fix}, extend=True).corrections.fixed == 1
    assert own_heads.ask("what is my balance", release="challenger").answer == "balance"
    assert own_heads.evaluate(orders=2).orders.routing["twin"].mean == 100
    own_heads.report(own_heads.home / "report.html")
    own_heads.reroute({"router.by_name": True})
    assert "only by name" in own_heads.ask("I forgot my PIN", release="challenger").warnings[0]


@pytest.mark.parametrize("slip", ["LOST_CRAD", "lost card", "balanse", "pni"])
def test_a_correction_with_a_mistyped_label_is_refused_with_the_likely_one(heads, slip):
    with pytest.raises(DataError, match=rf"row 1: bank has no answer '{slip}'. Did you mean '\w+'"):
        heads.learn({"bank": [{"question": "where is my card", "answer": slip}]}, extend=True)


def test_a_label_that_only_looks_mistyped_is_added_on_request(own_heads):
    fix = {"bank": [{"question": "I found my lost card again", "answer": "lost_card_2"}]}
    assert own_heads.learn(fix, extend=True, new_answers=True).corrections.fixed == 1


def test_rows_in_another_language_get_the_multilingual_embedder(own_heads, chat_model, tmp_path):
    rows = [{"question": q, "answer": a} for a, questions in GERMAN.items() for q in questions]
    later = own_heads.learn({"konto": rows})
    assert f"upgrade --to NEW_AGENT --set router.text_embedder={MULTILINGUAL_EMBEDDER}" in "".join(
        later.warnings
    )
    agent = Agent(home=tmp_path / "first")
    settings = {"backbone.model": chat_model, "expert.kind": "head"}
    rows += [row | {"question": f"Hallo, {row['question']}"} for row in rows]
    first = agent.learn({"konto": rows}, config="cpu-text", overrides=settings)
    assert first.settings["router.text_embedder"] == MULTILINGUAL_EMBEDDER
    assert agent.ask("Meine Bankkarte ist weg").answer == "karte"


@pytest.mark.parametrize(
    ("texts", "foreign"),
    [
        ("¿Dónde está mi pedido?|quiero cancelar la compra|where is my order|cancel it", True),
        ("我的订单在哪里|我想取消|退款", True),
        ("Welche Ziffer ist auf diesem Bild zu sehen?", True),
        (
            "wher is my ordr|plz cancl it|matress price|whey protien 2kg|refnd not recieved|emi",
            False,
        ),
        (
            "ERR_CONN_REFUSED in kubelet|NullPointerException at getUserById|segfault in libfoo",
            False,
        ),
        ("Spell out the digit.", False),
        ("digit?", False),
    ],
)
def test_another_language_is_told_from_careless_english(texts, foreign):
    assert is_foreign(texts.split("|")) == foreign
