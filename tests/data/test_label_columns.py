"""Labels as data sets store them, and advice that holds for all rows."""

import json
import re
import shlex

import pytest

from cfr_ray import Agent, InputError
from cfr_ray.cli.main import run

CARD = """---
dataset_info:
  features:
  - name: label
    dtype:
      class_label:
        names:
          '0': no
          '1': maybe
          '2': sure
---
# A card
"""


@pytest.fixture
def table(tmp_path):
    def write(*lines, name="train.csv"):
        (file := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(lines))
        return file

    return write


def answers(result):
    assert result.problems == []
    return [sample.answer for sample in result.samples]


def test_sentence_and_intent_count_only_where_nothing_else_does(save, check):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    beside = {"sentence": "Hello", "intent": "greet"}
    result = check(save(beside, beside | {"text": "q", "label": "x"}, beside | {"messages": turns}))
    assert answers(result) == ["greet", "x", "a"]
    assert [sample.question for sample in result.samples] == ["Hello", "q", "q"]


def test_an_ambiguous_file_gets_one_message_whose_every_choice_works(table, check):
    file = table(
        "text,row_id,team,lang,site", *(f"q{n},{n},t{n % 2},l{n % 3},x" for n in range(300))
    )
    (problem,) = check(file).problems
    assert "'team' (such as 't0', 't1')" in problem and "\n" not in problem
    keys = re.findall(r"--set data.columns.answer=(\w+) ", problem)
    assert keys == ["team", "lang"]
    assert [check(file, columns={"answer": key}).rows for key in keys] == [300, 300]


def test_a_candidate_with_gaps_says_so_and_comes_last(table, check):
    (problem,) = check(table("text,note,team", "a,,x", "b,hm,y", "c,so,x")).problems
    assert problem.index("answer=team") < problem.index("empty in 1 of 3 rows")


def test_two_usual_names_are_told_once_with_their_values(table, check):
    problem = check(table("text,label,output", *(f"q,a{n},b{n}" for n in range(300)))).problems[0]
    assert "'output' (such as 'b0')" in problem and problem.count("\n") == 1


def test_a_pair_of_sentences_is_advised_as_one_question(table, follow):
    file = table("sentence1,sentence2,label", "It is so wet.,It has rained here.,yes")
    assert follow(file, "no question")["samples"][0]["question"].count(".") == 2


def test_one_hot_columns(table, check):
    header = ",text,bus,train,ship"
    assert answers(check(table(header, "0,a,0,1,0", "1,b,1,0,0"))) == ["train", "bus"]
    file = table(header, "0,a,0,1,1", "1,b,0,0,0")
    assert re.search("data.lists=labels.*data.none=none", str(check(file).problems))
    assert answers(check(file, lists="labels", none="none")) == ["train, ship", "(out of scope)"]


def test_counts_that_are_at_times_0_and_1_are_not_one_hot(table, check):
    file = table("text,likes,shares", "a,1,0", "b,7,2")
    result = Agent(home=file.parent / "home").check(file, skip_bad_rows=True)
    assert "--set data.columns.answer=likes" in result.problems[0]


def test_named_columns_of_labels(table, check):
    file = table("text,tag1,tag2,late,wet", "a,x,y,1,1", "b,z,,,1")
    assert answers(check(file, lists="labels", columns={"answer": "tag1,tag2"})) == ["x, y", "z"]
    assert answers(check(file, lists="labels", columns={"answer": "late,wet"})) == [
        "late, wet",
        "wet",
    ]


@pytest.mark.parametrize(
    ("beside", "answer"),
    [
        ({}, "[1, 0, 1]"),
        ({"label_names": ["a", "b", "c"]}, "a, c"),
        ({"label_names": ["a", "c"]}, "a, c"),
    ],
)
def test_a_multi_hot_list_is_refused_with_advice_that_works(save, follow, beside, answer):
    file = save({"text": "q", "labels": [1, 0, 1]} | beside)
    assert follow(file, "multi-hot")["samples"][0]["answer"] == answer


def test_a_numbers_name_in_another_column_is_advised(save, follow):
    file = save({"text": "q", "label": 2, "label_name": "fees"})
    assert follow(file, "'label_name'")["samples"][0]["answer"] == "fees"


def test_numbers_take_their_names_from_the_card(table, check):
    card = table(CARD, name="README.md")
    file = table("text,label", "a,0", "b,2", name="data/train.csv")
    result = check(card.parent)
    assert answers(result) == ["no", "sure"] and "README.md" in result.warnings[0]
    file.write_text('text,label\na,"[0, 1, 1]"\nb,"[2]"')
    assert answers(check(file, lists="labels")) == ["maybe, sure", "sure"]
    file.write_text("text,label\na,3")
    assert "row 2: no such label" in check(file).problems[0]
    assert answers(check(table("text,label", "a,0", name="another/train.csv"))) == ["0"]


def test_withheld_test_labels_are_no_answers_unless_training_has_them(table, check):
    table("text,label", "c,-1", "d,-1", name="test.csv")
    table("text,label", "e,1", name="dev.csv")
    result = check(table("text,label", "a,0", "b,1").parent)
    assert result.test_rows == 1 and "every row's answer is -1" in result.warnings[0]
    assert check(table("text,label", "a,-1", "b,1").parent).test_rows == 2


def test_pairs_under_the_names_of_splits(table, check, follow):
    splits = {"train": [["Wake me up", "alarm"]], "oos_train": [["Sing it now", "oos"]]}
    result = check(table(json.dumps(splits | {"oos_test": [["Go on", "oos"]]}), name="a.json"))
    assert (answers(result), result.test_rows) == (["alarm", "oos"], 1)
    file = table(
        json.dumps({"train": [["alarm", "Wake me up"], ["oos", "Do a jig"]]}), name="a.json"
    )
    assert follow(file, "no question")["samples"][0]["answer"] == "alarm"


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        ("is_valid", "False", "True"),
        ("test", "0", "1"),
        ("In test set", "", "yes"),
        ("is_training_image", "1", "0"),
        ("is_train,is_val,is_test", "1,0,0", "0,1,0"),
    ],
)
def test_a_flag_marks_test_rows(table, check, names, train, test):
    result = check(table(f"text,label,{names}", f"a,x,{train}", f"b,y,{train}", f"c,y,{test}"))
    assert (answers(result), result.test_rows) == (["x", "y"], 1)


@pytest.mark.parametrize(("name", "values"), [("is_valid", "110"), ("test", "123")])
def test_a_flag_that_the_rows_do_not_bear_out_is_refused(table, follow, name, values):
    file = table(f"text,label,{name}", *(f"q{n},x,{value}" for n, value in enumerate(values)))
    assert follow(file, "unclear split")["rows"] == 3


def test_check_takes_several_data_and_its_advice_names_the_domain(table, tmp_path, capsys):
    good = table("text,label", "a,x", name="good.csv")
    odd = table("text,team", "a,x", "b,y", name="odd.csv")

    def check(*arguments):
        status = run(["check", *map(str, arguments), "--json", "--home", str(tmp_path / "h")])
        return status, json.loads(capsys.readouterr().out)

    assert "domains" not in check(good)[1]
    status, result = check(good, odd, tmp_path / "gone.csv")
    assert (status, result["rows"], len(result["problems"])) == (2, 1, 2)
    advice = re.search(r"--set domains.odd.\S+", result["problems"][1])[0]
    status, result = check(good, odd, *shlex.split(advice))
    assert (status, result["rows"], result["domains"]["odd"]["rows"]) == (0, 3, 2)
    with pytest.raises(InputError, match="Two domains are named good"):
        Agent(home=tmp_path / "h").check(good, good)


def test_advice_for_columns_of_labels_covers_the_rows_that_have_none(table, follow):
    file = table("comment,rude,spam", "You are so dull,1,1", "Thanks for all that,0,0")
    samples = follow(file, "no question")["samples"]
    assert [sample["answer"] for sample in samples] == ["rude, spam", "(out of scope)"]


def test_an_empty_list_among_lists_of_texts_suggests_json(save, follow):
    file = save({"text": "a", "output": []}, {"text": "b", "output": ["Kim", "Al"]})
    samples = follow(file, "some answers are []")["samples"]
    assert [sample["answer"] for sample in samples] == ["[]", '["Kim", "Al"]']


def test_some_test_labels_of_minus_one_are_warned_of(table, check):
    table("text,label", "c,-1", "d,1", name="test.csv")
    assert "answer -1 (1 of 2)" in check(table("text,label", "a,0", "b,1").parent).warnings[0]
