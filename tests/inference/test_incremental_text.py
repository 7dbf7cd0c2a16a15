"""Text that is decoded token by token, beside decoding it whole."""

import random

import pytest
import tokenizers
from tokenizers import decoders

from cfr_ray.data.sample import question_sample
from cfr_ray.inference.incremental_text import IncrementalText
from cfr_ray.inference.runner import Sampling

PIECES = ["the", " cat", " ", "  ", "\n", "é", "猫", "🙂", "\ufffd", ".", "<s>", " <s><s> "]


def byte_level():
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(
        ["the cat 猫猫 é🙂"] * 3, 266, special_tokens=["<s>"], show_progress=False
    )
    return made


def sentencepiece():
    """As Llama 2's: it drops a text's first space, and spells unknown characters in bytes."""
    words = ["▁", "▁the", "▁cat", "the", ".", *(f"<0x{n:02X}>" for n in range(256))]
    model = tokenizers.models.Unigram([(word, -1.0) for word in ["<unk>", *words]], 0, True)
    made = tokenizers.Tokenizer(model)
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    made.add_special_tokens(["<s>"])
    return made


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("opening", ["", "the cat"])
def test_the_text_equals_the_whole_decoding_and_is_never_taken_back(make, opening):
    tokenizer, chance = make(), random.Random(0)
    context = tokenizer.encode(opening).ids
    for _ in range(200):
        ids = tokenizer.encode("".join(chance.choices(PIECES, k=8))).ids
        text = IncrementalText(tokenizer.decode, context)
        whole = tokenizer.decode(context + ids).removeprefix(opening)
        for token in ids:
            text.add(token)
            assert whole.startswith(text.text.rstrip("\ufffd"))
        assert text.text == whole


def test_bytes_that_make_no_character_are_written_as_the_tokenizer_does():
    tokenizer = byte_level()
    ids = random.Random(0).choices(range(tokenizer.get_vocab_size()), k=500)
    text = IncrementalText(tokenizer.decode)
    for count, token in enumerate(ids, 1):
        text.add(token)
        assert text.text == tokenizer.decode(ids[:count])


def test_a_long_text_is_not_decoded_again_from_its_start():
    tokenizer, sizes = sentencepiece(), []
    text = IncrementalText(lambda ids: sizes.append(len(ids)) or tokenizer.decode(ids))
    for token in tokenizer.encode("<s>" * 50 + "the cat 猫🙂 " * 50).ids:
        text.add(token)
    assert max(sizes) <= 8


@pytest.mark.parametrize("stop", ["猫🙂", "é", "t 猫", "never"])
def test_a_stop_string_that_is_split_over_tokens_is_never_shown(runner, stop):
    said = "the cat 猫 café, a cat 猫🙂 sat"
    ids = runner.prompter.tokenizer.encode(said, add_special_tokens=False)
    made = runner.prepare(question_sample("say", []), (), Sampling(len(ids), stop=(stop,)))
    expected = said.partition(stop)[0]
    while made.finish_reason is None:
        made.state.extend(ids[made.tokens], 0.0)
        assert expected.startswith(made.text)
    assert made.text == expected
