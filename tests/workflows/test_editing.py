"""`relabel` and `forget --rows`, neither of which reads the old data."""

import numpy as np
import pytest

from cfr_ray import Agent, DataError, InputError
from cfr_ray.errors import EndedError
from cfr_ray.heads.ledger import Ledger
from cfr_ray.registry.home import Home
from cfr_ray.registry.store import Registry
from cfr_ray.routing.moments import load_moments
from tests import talk, tiny

REFUSAL = "I can't help with that."
NO_TESTS = {"data.holdout": 0}
SECRET = [
    {"question": "freeze the account of my late uncle", "answer": "estate"},
    {"question": "my uncle has died, what now", "answer": "estate"},
]


def stored(agent, name):
    """The newest release's head, text moments and ledger for a domain."""
    release = Registry(Home(agent.home), "default").release("challenger")
    domain = release.require_domain(name)
    text = load_moments(release.moments(domain).read())["text"]
    return release.readout(domain).head, text, Ledger.load(release.head_files(domain))


def assert_same_head(found, expected):
    assert found.answers == expected.answers
    np.testing.assert_allclose(found.weights, expected.weights, atol=2e-3)


def test_joining_labels_equals_learning_them_joined_and_renames_the_test_rows(own_heads):
    names = {"pin": "card", "lost_card": "card"}
    rows = [row | {"answer": names.get(row["answer"], row["answer"])} for row in talk.rows("bank")]
    done = own_heads.relabel("bank", "PIN=card", {"lost_card": "Card"})
    assert done.promoted and done.evaluation.matrix[-1] == [100, 100]
    assert own_heads.ask("I forgot my PIN").answer == "card"
    own_heads.learn({"joined": rows}, overrides={"data.holdout": 0.1})
    assert_same_head(stored(own_heads, "bank")[0], stored(own_heads, "joined")[0])


def test_a_removed_label_is_refused_and_free_for_another_domain(own_heads):
    assert own_heads.relabel("bank", "pin=").promoted
    for expert in ("auto", "bank"):
        assert own_heads.ask("I forgot my PIN", expert=expert).answer == REFUSAL
    codes = [row for row in talk.rows("bank") if row["answer"] == "pin"]
    own_heads.learn({"codes": [*codes, *SECRET]}, overrides=NO_TESTS)
    assert own_heads.ask("I forgot my PIN", release="challenger").expert == "codes"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["balanse=x"], "Did you mean 'balance'"),
        (["pin"], "write OLD=NEW"),
        (["pin=a", "pin=b"], "cannot be split"),
        (["pin=pin"], "at least one change"),
        ([f"{label}=" for label in talk.INTENTS["bank"]], "cfr forget bank"),
    ],
)
def test_a_relabel_that_cannot_be_meant_is_refused(heads, changes, message):
    with pytest.raises(InputError, match=message):
        heads.relabel("bank", *changes)


def test_forgetting_rows_equals_never_learning_them(own_heads):
    rows, gone = talk.rows("bank"), [*talk.rows("bank")[::5], *SECRET]
    own_heads.learn(
        {"whole": rows + SECRET, "rest": [r for r in rows if r not in gone]}, overrides=NO_TESTS
    )
    done = own_heads.forget("whole", rows=gone)
    assert (done.forgotten_rows, done.domains[-2].rows) == (len(gone), done.domains[-1].rows)
    (head, text, ledger), (same_head, same_text, _) = (
        stored(own_heads, n) for n in ("whole", "rest")
    )
    assert_same_head(head, same_head)
    np.testing.assert_allclose(text.gram, same_text.gram, atol=1e-5)
    np.testing.assert_allclose(text.groups.centres, same_text.groups.centres, atol=1e-5)
    assert b"estate" not in b"".join(ledger.dump().values())
    for never in (gone[:1], [rows[1] | {"answer": "pin"}], [{"question": "who are you"}]):
        with pytest.raises(DataError, match="never learned, or has already forgotten, 1 of these"):
            own_heads.forget("whole", rows=never)


def test_a_forgotten_correction_leaves_no_pin_also_after_a_relabel_a_merge_and_a_replace(own_heads):
    before = stored(own_heads, "bank")[0]
    fixes = [*SECRET, {"question": "how do I make pancakes", "answer": "pin"}]
    assert own_heads.learn({"bank": fixes}, extend=True).corrections.fixed == 3
    own_heads.relabel("bank", "estate=death")
    again = own_heads.learn(
        {"bank": talk.rows("bank")}, replace=True, overrides={"data.holdout": 0.1}
    )
    assert again.earlier_corrections["bank"].kept == 3
    own_heads.forget("bank", rows=[{"question": fixes[2]["question"]}])
    assert own_heads.ask("how do I make pancakes", release="challenger").answer == "recipe"
    own_heads.merge("kitchen", "bank", into="both")
    own_heads.forget("both", rows=[SECRET[0], SECRET[1] | {"answer": "death"}])
    head, text, ledger = stored(own_heads, "both")
    assert set(head.answers) == {*before.answers, *talk.INTENTS["kitchen"]}
    assert text.groups.counts.tolist() == np.bincount(ledger.entries["text"]).tolist()
    assert own_heads.ask(SECRET[0]["question"], release="challenger").expert is None


def test_a_purge_of_rows_ends_the_releases_that_hold_them_and_leaves_no_trace(own_heads):
    own_heads.learn({"bank": SECRET}, extend=True)
    own_heads.forget("bank", rows=SECRET[:1])
    done = own_heads.forget("bank", rows=SECRET, purge=True)
    assert (done.purge.ended, done.champion, done.forgotten_rows) == ([3, 4], 5, 1)
    with pytest.raises(EndedError):
        own_heads.status(release=3)
    assert own_heads.status(release=2).problems == own_heads.status().problems == []
    files = [file for file in own_heads.home.rglob("*.json") if b"estate" in file.read_bytes()]
    assert files == []


def test_an_upgrade_does_not_teach_again_what_was_edited_away(own_heads, tmp_path):
    tiny.write_rows(tmp_path / "notes.jsonl", [*SECRET, *talk.rows("kitchen")[:6]])
    own_heads.forget("kitchen")
    own_heads.learn(tmp_path / "notes.jsonl", overrides=NO_TESTS)
    own_heads.promote(own_heads.forget("notes", rows=SECRET).release)
    assert own_heads.upgrade(to="new").upgraded[-1].outcome == "carried"
    answer = Agent("new", own_heads.home).ask(SECRET[0]["question"], expert="notes", force=True)
    assert answer.answer == "recipe"


def test_a_closed_set_lora_can_be_relabelled_and_forgets_no_rows(agent, domains):
    with pytest.raises(InputError, match="no labels to change"):
        agent.relabel("colour", "red=rot")
    with pytest.raises(InputError, match=r"cannot forget single rows.*--replace"):
        agent.forget("colour", rows=domains["colour"])
    agent.learn(domains["colour"], replace=True, overrides=tiny.TRAINING | {"expert.closed": True})
    done = agent.relabel("colour", "red=blue", "blue=red", "green=")
    assert done.promoted and done.evaluation.out_of_scope_recall == {"colour": 100}
    answers = [agent.ask("what colour", tiny.png(each)).answer for each in tiny.COLOURS]
    assert answers == ["blue", REFUSAL, "red"]
