"""Rows that a program passes give what their file gives."""

import datasets
import pandas as pd
import pytest
from PIL import Image

from cfr_ray import Agent, InputError
from tests import tiny


def rows_of(folder, split):
    rows = tiny.read_rows(folder / f"{split}.jsonl")
    return [row | {"image": Image.open(folder / row["image"])} for row in rows]


def test_learning_rows_gives_the_expert_that_their_file_gives(trained, llava, domains, tmp_path):
    train, test = (rows_of(domains["bins"], split) for split in ("train", "test"))
    agent = Agent(home=tmp_path / "home")
    settings = {"backbone.model": llava, **tiny.LASTING, **tiny.TRAINING}
    splits = {"train": pd.DataFrame(train).assign(camera=7), "test": test}
    released = agent.learn({"bins": splits}, config="cpu", overrides=settings)
    assert released.domains[0].expert_sha256 == trained.status().domains[0].expert_sha256
    assert (released.read_as["bins"]["image"], released.ignored) == ("image", {"bins": ["camera"]})
    assert agent.learn(domains["colour"], overrides=tiny.TRAINING).evaluation.matrix[-1] == [
        100,
        100,
    ]
    with pytest.raises(InputError, match="domain's name"):
        agent.learn(train)


def test_evaluate_and_predict_take_rows(trained, domains, tmp_path):
    rows = rows_of(domains["colour"], "test")
    assert trained.evaluate({"colour": datasets.Dataset.from_list(rows)}).matrix == [[100]]
    trained.predict(domains["colour"], tmp_path / "out.jsonl")
    assert trained.predict(rows) == tiny.read_rows(tmp_path / "out.jsonl")
    with pytest.warns(UserWarning, match="'notes' is ignored"):
        trained.predict([{"question": "what colour", "notes": "The light was very low."}])


def test_a_split_column_is_followed_by_learn_and_evaluate(agent, domains, tmp_path):
    rows = [{"question": f"say {n}", "answer": "yes", "split": "train"} for n in range(9)]
    frame = pd.DataFrame([*rows, {"question": "say more", "answer": "yes", "split": "test"}])
    frame.to_csv(file := tmp_path / "words.csv")
    released = agent.learn(file, overrides={"train.max_steps": 1})
    assert released.domains[-1].rows == 9 and len(released.evaluation.matrix[-1]) == 3
    assert "only its held-out rows" in agent.evaluate(file, release=3).warnings[0]
