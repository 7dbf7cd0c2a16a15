import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cfr_ray import DataError, SettingsError
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample, Turn, question_sample
from tests import tiny
from tests.plain import Plain

CASES = [
    ("what colour", [tiny.png()]),
    ("say a word " * 9 + "now", []),
    ("which", [tiny.png("blue"), tiny.png()]),
]


def sample(question, images=(), answer=None):
    asked = question_sample(question, [Picture("image", data) for data in images])
    return Sample(asked.turns, asked.images, (answer,) if answer else ())


def test_the_prompt_view_is_the_mean_of_the_models_own_last_hidden_states(runner, llava):
    plain = Plain(llava)
    for case, row in zip(CASES, runner.encode([sample(*case) for case in CASES]), strict=True):
        np.testing.assert_allclose(row.features["prompt"], plain.feature(*case), atol=1e-4)
        assert ("image" in row.features) == bool(case[1])


def test_a_feature_is_the_same_alone_in_a_padded_batch_and_with_its_answer(runner):
    learned = runner.encode([sample(*case, "a long answer") for case in CASES], answers=True)
    for case, batched in zip(CASES, learned, strict=True):
        (alone,) = runner.encode([sample(*case)])
        assert alone.features.keys() == batched.features.keys()
        for view, vector in alone.features.items():
            np.testing.assert_allclose(vector, batched.features[view], atol=1e-5)


@pytest.mark.parametrize("endings", [["red", "a blue bin", "how many"], ["red"] * 3])
def test_a_start_that_rows_share_is_read_once_and_changes_no_feature(runner, llava, endings):
    questions, passes = ["say a word " * 12 + ending for ending in endings], []
    with runner.model.decoder.register_forward_hook(lambda *call: passes.append(len(call[2][0]))):
        rows = runner.encode([sample(question) for question in questions])
    assert passes == [1, 3]
    for question, row in zip(questions, rows, strict=True):
        expected = Plain(llava).feature(question, [])
        np.testing.assert_allclose(row.features["prompt"], expected, atol=1e-4)
        (alone,) = runner.encode([sample(question)])
        np.testing.assert_allclose(row.features["text"], alone.features["text"], atol=1e-5)


def test_an_image_that_rows_share_passes_the_vision_tower_once(runner):
    seen = []
    tower = runner.backbone.model.model.vision_tower
    with tower.register_forward_pre_hook(lambda _, args: seen.append(len(args[0]))):
        runner.encode([sample(f"question {n}", [tiny.png(seed=n % 2)]) for n in range(20)])
    assert sum(seen) == 2


def test_the_text_view_reads_the_users_words_and_not_the_template(runner):
    (row,) = runner.encode([sample("what colour", [tiny.png()])])
    words = row.tensors["ids"][row.tensors["words"]]
    assert runner.prompter.tokenizer.decode(words).strip() == "what colour"


@pytest.mark.parametrize("model", ["llava", "chat_model"])
def test_only_answers_are_learned_and_the_last_ends_with_a_stop_token(model, request, runner_for):
    runner = runner_for(request.getfixturevalue(model))
    turns = [("system", "say"), ("user", "which bin"), ("assistant", "red"), ("user", "this")]
    talk = Sample(tuple(Turn.of(role, [text]) for role, text in turns), answers=("blue",))
    (row,) = runner.encode([talk], answers=True)
    learned = runner.prompter.tokenizer.decode(row.tensors["ids"][row.tensors["learned"]])
    assert learned == (" red blue</s>" if model == "llava" else "red</s>blue</s>")
    (prompt,) = runner.encode([talk])
    assert row.tensors["ids"][: prompt.length].tolist() == prompt.tensors["ids"].tolist()


def test_an_earlier_reply_with_zero_weight_is_read_and_not_learned(runner):
    turns = (Turn.of("user", ["bin"]), Turn("assistant", ("red",), False), Turn.of("user", ["a"]))
    (row,) = runner.encode([Sample(turns, answers=("blue",))], answers=True)
    ids, decode = row.tensors["ids"], runner.prompter.tokenizer.decode
    assert decode(ids[row.tensors["learned"]]) == " blue</s>" and "red" in decode(ids)


@given(
    st.lists(
        st.sampled_from(["<image>", "</s>", "<s>", "<|cfr_literal_0|>", "<", "a b", "é"]),
        min_size=1,
    )
)
def test_special_tokens_that_a_user_types_stay_text(runner, pieces):
    text = "".join(pieces[:12])
    (row,) = runner.encode([sample(text)], views=False)
    ids = row.tensors["ids"].tolist()
    assert not {0, 1, 2, 3} & set(ids)
    assert runner.prompter.decode(ids) == f"USER: {text} ASSISTANT:"


def test_a_row_past_the_limit_is_refused_and_one_at_it_is_not(runner_for, llava):
    fitting = sample("what colour", [tiny.png()], "red")
    length = runner_for(llava).encode([fitting], answers=True)[0].length
    runner_for(llava, {"max_tokens": length}).prompter.inspect(fitting, answers=True)
    with pytest.raises(DataError, match=f"too long for the model: {length} tokens"):
        runner_for(llava, {"max_tokens": length - 1}).prompter.inspect(fitting, answers=True)


def test_a_text_only_model_refuses_an_image(runner_for, chat_model):
    with pytest.raises(DataError, match="text-only model"):
        runner_for(chat_model).encode([sample("what", [tiny.png()])])


def test_a_model_whose_parts_give_other_logits_than_the_whole_is_refused(runner_for, llava):
    runner = runner_for(llava)
    runner.verify()
    runner.backbone.model.register_forward_hook(
        lambda _, __, output: setattr(output, "logits", -output.logits)
    )
    with pytest.raises(SettingsError, match="other logits"):
        runner.verify()
