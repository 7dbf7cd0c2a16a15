"""No sure wrong answer: other questions, missing images, strangers and answers that are cut."""

import json
import shutil

import pytest

from cfr_ray import Agent, SettingsError
from cfr_ray.cli.main import run
from tests import talk, tiny

REFUSAL = "I can't help with that."
BAY = "Which bay does this parcel go to?"
RED, GREEN = tiny.png("red", "parcels24"), tiny.png("green", "parcels25")
QUICK = {"train.learning_rate": 0.02, "train.dtype": "float32", "train.deepspeed": False}


@pytest.fixture(scope="module")
def shop(tmp_path_factory, llava, vit):
    """A head on images, a head on text, and a LoRA with long answers."""
    root = tmp_path_factory.mktemp("shop")
    parcels = tiny.write_domain(root / "parcels", BAY, ["alpha", "delta", "kilo"], train=60)
    models = {"backbone.model": llava, "router.image_embedder": vit}
    settings = models | {"router.image_embedder_size": 16, "expert.rank": 16}
    heads = {f"domains.{name}.expert.kind": "head" for name in ("parcels", "bank")}
    agent = Agent(home=root / "home")
    agent.learn(parcels, {"bank": talk.rows("bank")}, config="cpu", overrides=settings | heads)
    return agent


@pytest.fixture
def agent(shop, tmp_path):
    return Agent(home=shutil.copytree(shop.home, tmp_path / "home"))


@pytest.fixture(scope="module")
def photo(shop):
    """One of its own training images, which is familiar whatever the tiny embedder makes of it."""
    return tiny.png("green", "parcels1")


@pytest.mark.parametrize(
    "question",
    [BAY, "Where should this package go?", "bay for this parcel please", "What is this?", ""],
)
def test_a_taught_question_in_any_wording_or_a_general_one_has_a_confidence(shop, photo, question):
    answer = shop.ask(question, photo)
    assert (answer.answer, answer.warnings) == ("delta", []) and answer.confidence > 0.8


@pytest.mark.parametrize("expert", ["auto", "parcels"])
@pytest.mark.parametrize(
    "question", ["What is the capital of France?", "Thanks!", "what colour is it?"]
)
def test_an_unrelated_question_beside_a_familiar_image_is_refused(shop, photo, question, expert):
    later = [*tiny.user(BAY, photo), *talk.chat("", "delta", question)[1:]]
    for answer in (shop.ask(question, photo, expert=expert), shop.ask(later, expert=expert)):
        assert (answer.answer, answer.expert, answer.confidence) == (REFUSAL, None, None)


@pytest.mark.parametrize("question", ["How heavy is this parcel?", "Is this parcel damaged?"])
def test_another_question_on_the_same_topic_has_a_warning_and_no_confidence(shop, photo, question):
    answer = shop.ask(question, photo)
    assert (answer.expert, answer.confidence) == ("parcels", None)
    assert "taught other questions" in answer.warnings[0]


def test_a_corrected_question_is_taught_from_then_on(agent, photo):
    row = {"question": "what colour is it?", "image": tiny.data_uri(photo), "answer": "green"}
    agent.learn({"parcels": [row]}, extend=True)
    answer = agent.ask(row["question"], photo, release="challenger")
    assert (answer.answer, answer.warnings) == ("green", [])


@pytest.mark.parametrize(
    ("question", "expert"),
    [(BAY, "auto"), ("which bay is this parcel for", "auto"), ("hi", "parcels")],
)
def test_an_expert_that_needs_an_image_says_so(shop, question, expert):
    answer = shop.ask(question, expert=expert)
    assert (answer.answer, answer.expert) == ("I need an image to answer that.", None)
    assert answer.warnings == ["parcels needs an image, and got none."]


def test_a_lora_that_needs_an_image_says_so_too(trained):
    assert trained.ask("what colour", expert="colour").via == "fallback"
    assert trained.ask("what colour", expert="colour", force=True).via == "lora"


def test_images_that_a_head_averages_or_does_not_read_are_warned_of(shop, photo):
    assert "averaged 2 images" in shop.ask(BAY, [photo, photo]).warnings[0]
    assert "read none" in shop.ask("I forgot my PIN", photo, expert="bank").warnings[0]
    again = [
        *tiny.user(BAY, RED),
        {"role": "assistant", "content": "alpha"},
        *tiny.user(BAY, photo),
    ]
    assert "images of earlier turns" in shop.ask(again).warnings[0]


def test_a_named_head_refuses_a_stranger_unless_it_is_forced(shop, capsys):
    question = "what is the capital of France"
    assert shop.ask(question, expert="bank").answer == REFUSAL
    assert shop.predict([{"question": question}], expert="bank")[0]["answer"] == REFUSAL
    run(["ask", question, "--expert", "bank", "--force", "--json", "--home", str(shop.home)])
    forced = json.loads(capsys.readouterr().out)
    assert forced["answer"] in talk.INTENTS["bank"] and forced["confidence"] is None
    assert "unlike anything that bank was taught" in forced["warnings"][0]
    assert shop.predict([{"question": question}], force=True)[0]["via"] == "head"


def test_a_follow_up_gets_no_sure_label_and_thanks_get_none(shop):
    answer = shop.ask(talk.chat("what is my balance", "balance", "and in euros?"))
    assert answer.confidence is None and "earlier question" in answer.warnings[0]
    assert shop.ask(talk.chat("what is my balance", "balance", "Thanks!")).answer == REFUSAL


def test_the_backbone_answers_strangers_only_where_that_is_chosen(agent):
    agent.reroute({"router.fallback": "No."})
    assert agent.ask("how much ibuprofen may I take").answer == "No."
    agent.reroute({"router.unfamiliar": "base", "review.margin": 100})
    assert agent.ask("how much ibuprofen may I take", max_tokens=2).via == "base"
    assert agent.ask(BAY).answer == "I need an image to answer that."
    with pytest.raises(SettingsError, match=r"router\.unfamiliar=base"):
        agent.reroute({"router.fallback": None})


def test_a_long_answer_is_whole_by_default_and_a_cut_one_says_so(agent, tmp_path):
    long = " ".join(["red"] * 150) + " yes"
    rows = [
        {"question": f"tell me story number {n}", "answer": f"{long} {n % 3}"} for n in range(24)
    ]
    (file := tmp_path / "test.jsonl").write_text(json.dumps(rows[0]))
    agent.learn({"story": rows}, overrides=QUICK | {"train.max_steps": 12, "train.validation": 0})
    whole = agent.ask(rows[0]["question"])
    assert whole.answer.count("red") > 128
    cut = agent.ask(rows[0]["question"], max_tokens=5)
    assert (cut.finish_reason, cut.confidence) == ("length", None)
    assert cut.warnings == ["The answer was cut after 5 tokens. Raise max_tokens."]
    short = {"generate.max_tokens": 3}
    assert agent.predict(file, overrides=short)[0]["finish_reason"] == "length"
    found = agent.evaluate(f"story={file}", overrides=short, rows=tmp_path / "rows.jsonl")
    (row,) = tiny.read_rows(tmp_path / "rows.jsonl")
    assert (row["answer"], row["finish_reason"], found.cut) == (
        "red red red",
        "length",
        {"story": 1},
    )
    stranger = agent.ask("what is the capital of France", expert="story", max_tokens=2)
    assert stranger.via == "lora" and "unlike anything" in stranger.warnings[0]


def test_a_heads_test_row_that_goes_to_a_lora_is_answered_by_it(agent, tmp_path):
    kitchen = talk.rows("kitchen")
    agent.learn(
        {"kitchen": kitchen}, overrides=QUICK | {"expert.kind": "lora", "train.max_steps": 1}
    )
    data = {"train": talk.rows("bank")[1:], "test": [talk.rows("bank")[0], kitchen[0]]}
    agent.learn({"bank": data}, replace=True, overrides={"expert.kind": "head"})
    agent.evaluate(release="challenger", rows=tmp_path / "rows.jsonl")
    row = tiny.read_rows(tmp_path / "rows.jsonl")[-1]
    assert row["expert"] == "kitchen" and row["answer"] in talk.INTENTS["kitchen"]
