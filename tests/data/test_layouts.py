"""One contract for every layout."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.fields.columns import Columns
from cfr_ray.data.fields.row import Row
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.layouts.table import LAYOUTS

ASKED = "Which bin is it?"
USER, REPLY = {"role": "user", "content": ASKED}, {"role": "assistant", "content": "glass"}
CHOICE = {"result": [{"type": "choices", "value": {"choices": ["glass"]}}]}
EXAMPLES = {
    "question_answer": [
        {"question": ASKED, "answer": "glass"},
        {"instruction": ASKED, "output": "glass"},
        {"prompt": ASKED, "chosen": "glass", "rejected": "paper"},
    ],
    "conversation": [
        {"messages": [USER, REPLY]},
        {"conversations": [{"from": "prompter", "value": ASKED}, {"from": "AI", "value": "glass"}]},
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
            "contents": [
                {"role": "user", "parts": [{"text": ASKED}]},
                {"role": "model", "parts": [{"text": "glass"}]},
            ],
        },
    ],
    "prompt_completion": [
        {"prompt": [USER], "completion": [REPLY]},
        {"chosen": [USER, REPLY], "rejected": [USER, REPLY | {"content": "paper"}]},
        {"conversations": [USER], "chosen": REPLY, "rejected": REPLY | {"content": "paper"}},
    ],
    "exchanges": [
        {"texts": [{"user": ASKED, "assistant": "glass"}]},
        {"conversation": [{"system": "", "input": ASKED, "output": "glass"}]},
    ],
    "stem": [{"question": {"stem": ASKED, "level": 2}, "answerKey": "glass"}],
    "parallel_lists": [{"questions": [ASKED], "answers": ["glass"]}],
    "label_studio": [{"data": {"question": ASKED}, "annotations": [CHOICE]}],
    "donut": [
        {"ground_truth": json.dumps({"gt_parses": [{"question": ASKED, "answer": "glass"}]})},
    ],
    "nested": [
        {"qas": [{"question": ASKED, "answers": [{"text": "glass", "answer_start": 3}]}]},
        {"paragraphs": [{"qas": [{"question": ASKED, "answer": "glass"}]}]},
    ],
}
CASES = [(name, row) for name in LAYOUTS for row in EXAMPLES[name]]


@pytest.mark.parametrize(("name", "fields"), CASES)
def test_a_layout_takes_its_own_rows_and_no_key_of_any_other(name, fields):
    row = Row(fields, Columns(DataSettings()), Usage(), "", cells=False)
    for other, layout in LAYOUTS.items():
        if layout(row) is not None:
            assert other == name
            break
        assert row.unused() == list(fields)


@pytest.mark.parametrize(("name", "fields"), CASES)
def test_every_layout_uses_or_reports_the_keys_beside_its_own(name, fields, save, check):
    beside = {"scan": "red.png", "system": "Be brief.", "context": "A jar.", "camera": 7}
    result = check(save(fields | beside, fields | beside | {"split": "test"}))
    assert (result.problems, result.rows, result.test_rows) == ([], 1, 1)
    assert result.samples[0].model_dump() == {
        "system": "Be brief.",
        "question": f"A jar.\n\n{ASKED}",
        "answer": "glass",
        "images": 1,
    }
    assert (result.read_as["image"], result.read_as["split"]) == ("scan", "split")
    told = {key for keys in result.read_as.values() for key in keys.split(", ")}
    assert {*fields, *beside} <= told | {*result.ignored} and "camera" in result.ignored


CLEAN = [fields | {"image": "red.png"} for _, fields in CASES] + [
    {"question": ASKED, "answer": 1, "choices": ["paper", "glass"], "hint": "It is a jar."},
    {"question": ASKED, "answer": "B", "A": "paper", "B": "glass", "system": "French"},
    {"instruction": ASKED, "input": "jar", "output": "glass", "history": [["Hi", "Hello"]]},
    {"question": ASKED, "answer": "glass", "image_1": "red.png", "image_2": "blue.png"},
    {"question": ASKED, "answer": "glass", "split": "test"},
    {"messages": [USER, REPLY], "weight": 0},
]
NAMES = st.text("abcxyz_ é", min_size=2, max_size=8).filter(lambda name: name.strip("_ ")) | (
    st.sampled_from(["notes", "Frage", "col 3", "data", "source", "type", "caption", "q1"])
)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_renaming_any_key_gives_the_same_rows_or_a_message_that_names_it(save, check, data):
    row = data.draw(st.sampled_from(CLEAN))
    old, new = (
        data.draw(st.sampled_from(list(row))),
        data.draw(NAMES.filter(lambda n: n not in row)),
    )
    other = {"question": "What else?", "answer": "nothing"}
    before = check(save(row, other))
    after = check(save({new if key == old else key: value for key, value in row.items()}, other))
    if (after.samples, after.test_rows) != (before.samples, before.test_rows):
        named = any(repr(new) in text for text in after.problems + after.warnings)
        assert named or new in after.ignored or (after.problems and after.read_as["rows"] == new)
        assert "paper" not in [sample.answer for sample in after.samples]


def test_squad_gives_a_row_for_each_question_with_its_passage(save, check):
    qas = [
        {"id": "a", "question": "When?", "answers": [{"text": "nine", "answer_start": 9}]},
        {"id": "b", "question": "What?", "answers": {"text": ["a pool"], "answer_start": [0]}},
    ]
    article = {"title": "Pools", "paragraphs": [{"context": "Opens at nine.", "qas": qas}]}
    (file := save(name="train.json")).write_text(json.dumps({"version": "1", "data": [article]}))
    result = check(file)
    assert [(s.question, s.answer) for s in result.samples] == [
        ("Opens at nine.\n\nWhen?", "nine"),
        ("Opens at nine.\n\nWhat?", "a pool"),
    ]
    assert {"title", "version"} <= {*result.ignored}
