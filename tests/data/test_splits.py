"""No test row is trained on in silence."""

import json

import pytest

from tests import tiny


def rows(word, count, **more):
    return [{"question": f"{word} {n}?", "answer": f"{word} {n}", **more} for n in range(count)]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training.jsonl", "Testing.jsonl"),
        ("train.jsonl", "dev.jsonl"),
        ("train.jsonl", "validate.json"),
        ("vqa_train.jsonl", "vqa_test.jsonl"),
        ("TrainSet.jsonl", "TestSet.jsonl"),
        ("train-v1.1.jsonl", "dev-v1.1.jsonl"),
        ("Training/rows.jsonl", "Validate/rows.jsonl"),
        ("unpacked/train.jsonl", "unpacked/test.jsonl"),
    ],
)
def test_splits_as_people_name_them(save, check, train, test):
    save(*rows("held", 2), name=f"set/{test}")
    folder = save(*rows("own", 3), name=f"set/{train}").parents[train.count("/")]
    result = check(folder)
    assert (result.problems, result.warnings, result.rows, result.test_rows) == ([], [], 3, 2)
    assert all("own" in sample.question for sample in result.samples)


@pytest.mark.parametrize(
    ("key", "train", "test"),
    [("Split", "Train", "TEST"), ("set", "training", "dev"), ("is_test", False, True)],
)
def test_a_column_holds_rows_out(save, check, key, train, test):
    result = check(save(*rows("held", 2, **{key: test}), *rows("own", 3, **{key: train})))
    assert (result.rows, result.test_rows, result.read_as["split"]) == (3, 2, key)


def test_lists_under_the_names_of_splits(save, check):
    file = save(name="all.json")
    file.write_text(
        json.dumps({"train": rows("own", 3), "val": rows("a", 1), "test": rows("b", 2)})
    )
    result = check(file)
    assert (result.rows, result.test_rows) == (3, 2)
    assert "validation rows: neither trained nor tested on" in result.warnings[0]


def test_a_test_file_without_answers_gives_way_to_the_validation_file(save, check):
    save({"question": "Hidden?"}, {"question": "Hidden too?", "answer": ""}, name="test.jsonl")
    save(*rows("held", 1), name="val.jsonl")
    result = check(save(*rows("own", 3)).parent)
    assert (result.problems, result.test_rows) == ([], 1)
    assert "test.jsonl: it has no answers, so it is not tested on" in result.warnings[0]


def test_a_test_file_that_lacks_only_some_answers_is_a_problem(save, check):
    save({"question": "Hidden?"}, *rows("held", 1), name="test.jsonl")
    assert "test.jsonl row 1: no answer" in check(save(*rows("own", 3)).parent).problems[0]


def test_training_on_what_is_named_as_a_test_set_is_warned_of(save, check):
    assert (
        "test.jsonl is named as test" in check(save(*rows("a", 2), name="test.jsonl")).warnings[0]
    )
    save(name="test/1.png").write_bytes(tiny.png())
    assert "in a test folder" in check(save(*rows("a", 2, image="test/1.png"))).warnings[0]


@pytest.mark.parametrize(
    ("pattern", "splits"),
    [
        ("{split}/{label}", ("Training", "Testing")),
        ("seg_{split}/seg_{split}/{label}", ("train", "test")),
        ("{label}/{split}", ("train", "val")),
    ],
)
def test_class_folders_with_splits(tmp_path, check, pattern, splits):
    for split, count in zip(splits, (2, 1), strict=True):
        for label in ("red", "blue"):
            (folder := tmp_path / "d" / pattern.format(split=split, label=label)).mkdir(
                parents=True
            )
            for n in range(count):
                (folder / f"{n}.png").write_bytes(tiny.png(label, f"{split}{n}"))
    result = check(tmp_path / "d", question="What?")
    assert [sample.answer for sample in result.samples] == ["blue", "blue", "red", "red"]
    assert (result.test_rows, result.read_as["answer"]) == (2, "folder")


def test_pictures_of_trains_are_a_class(tmp_path, check):
    for label in ("bus", "train"):
        (tmp_path / "d" / label).mkdir(parents=True)
        (tmp_path / "d" / label / "1.png").write_bytes(tiny.png(seed=label))
    assert [s.answer for s in check(tmp_path / "d", question="What?").samples] == ["bus", "train"]
