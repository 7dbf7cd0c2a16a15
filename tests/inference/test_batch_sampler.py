"""Choosing a batch's tokens, beside transformers' logits processors."""

import random
from collections import Counter

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cfr_ray.data.sample import question_sample
from cfr_ray.inference.batch_sampler import BatchSampler, Row, choose_row_by_row, choose_together
from cfr_ray.inference.constraint import ANY_OBJECT
from cfr_ray.inference.grammar import fitted, mask_of
from cfr_ray.inference.runner import Sampling
from cfr_ray.inference.sampling import SamplingState

SIZE = 203
both_ways = pytest.mark.parametrize("choose", [choose_together, choose_row_by_row])


def row(prompt=(), allowed=None, **sampling):
    mask = fitted(mask_of(allowed), SIZE) if allowed else None
    return Row(SamplingState(Sampling(**sampling), prompt, SIZE), mask)


def mixed_rows(count):
    """Return rows with settings of every kind, each some tokens into its answer."""
    chance, rows = random.Random(0), []
    choices = {
        "temperature": [0, 1e-300, 0.7, 2],
        "top_k": [0, 0, 1, 5, 1000],
        "top_p": [1, 1, 0, 0.5, 0.99],
        "min_p": [0, 0.1],
        "repetition_penalty": [1, 1.5],
        "presence_penalty": [0, 1],
        "frequency_penalty": [0, -0.5],
        "logit_bias": [(), ((3, 2.0), (SIZE - 1, 4.0))],
        "allowed": [None, [7], range(1, SIZE + 9, 3)],
    }
    for seed in range(count):
        settings = {name: chance.choice(values) for name, values in choices.items()}
        rows.append(row(chance.sample(range(SIZE + 9), 40), seed=seed, **settings))
        for token in chance.choices(range(SIZE), k=30):
            rows[-1].state.record(token)
    return rows


def random_logits(rows, size=SIZE):
    return 2 * torch.randn(rows, size, generator=torch.Generator().manual_seed(0))


@both_ways
@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        (
            {"top_k": 9, "top_p": 0.8},
            [transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.8)],
        ),
        (
            {"allowed": range(50, SIZE), "top_p": 0.4},
            [
                transformers.SuppressTokensLogitsProcessor(range(50)),
                transformers.TopPLogitsWarper(0.4),
            ],
        ),
    ],
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives(choose, options, warpers):
    logits, draws = random_logits(1), 300
    rows = [row(temperature=1.5, **options) for _ in range(draws)]
    for number, each in enumerate(rows):
        each.state.quantile = (number + 0.5) / draws
    counts = Counter(choose(logits.expand(draws, -1), rows).tolist())
    chances = transformers.LogitsProcessorList(warpers)(None, logits / 1.5)[0].softmax(0)
    assert set(counts) <= set(chances.nonzero()[:, 0].tolist())
    assert [counts[n] for n in range(SIZE)] == pytest.approx((chances * draws).tolist(), abs=1)


def test_a_seeded_answer_draws_afresh_for_each_token():
    logits, only, tokens = torch.zeros(1, SIZE), row(temperature=1, seed=0), []
    for _ in range(20):
        tokens.append(int(choose_together(logits, [only])))
        only.state.record(tokens[-1])
    assert len(set(tokens)) > 15


def test_a_row_gets_the_same_token_alone_as_in_any_batch():
    rows, logits = mixed_rows(200), random_logits(200).bfloat16().float()  # So that some are equal.
    given = logits.clone()
    alone = [int(choose_together(logits[n : n + 1], [each])) for n, each in enumerate(rows)]
    assert choose_together(logits, rows).tolist() == alone
    assert choose_row_by_row(logits, rows).tolist() == alone
    assert torch.equal(logits, given)


@both_ways
def test_equal_logits_share_their_chance_and_top_k_keeps_only_so_many(choose):
    rows = [row(temperature=1, top_k=3, seed=seed) for seed in range(40)]
    assert set(choose(torch.zeros(40, SIZE), rows).tolist()) == {0, 1, 2}


@both_ways
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_mask_holds_whatever_the_logits_are(choose, value):
    options = [{}, {"temperature": 1}, {"temperature": 1, "top_p": 0.5}]
    rows = [row(allowed=[5, 90], seed=0, **each) for each in options]
    assert set(choose(torch.full((3, SIZE), value), rows).tolist()) <= {5, 90}


def test_choosing_needs_no_value_from_the_device():
    """A meta tensor has no values, so any read of one fails."""
    tokens = choose_together(torch.empty(200, SIZE, device="meta"), mixed_rows(200))
    assert (tokens.device.type, tokens.shape) == ("meta", (200,))


def sequences_of(runner, samplings):
    return [runner.prepare(question_sample("say", []), (), each).state for each in samplings]


def test_a_step_of_every_kind_of_row_reads_once_and_gives_the_models_logprobs(runner):
    reads = []

    class Lists(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            reads.extend([function] * (function is torch.Tensor.tolist))
            return function(*args, **kwargs or {})

    class Values(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names = ("_local_scalar_dense", "nonzero", "masked_select")
            reads.extend([function] * (function.overloadpacket.__name__ in names))
            return function(*args, **kwargs or {})

    samplings = [
        Sampling(logprobs=3, ignore_eos=True),
        Sampling(temperature=1, top_p=0.9, seed=0, repetition_penalty=1.2),
        Sampling(logprobs=0, logit_bias=((9, 100.0),)),
        Sampling(logprobs=5, constraint=ANY_OBJECT, temperature=1, top_k=4, seed=0),
    ]
    sequences = sequences_of(runner, samplings)
    logits = random_logits(4, runner.model.head.out_features)
    with Lists(), Values():
        BatchSampler().extend(sequences, logits)
    assert reads == [torch.Tensor.tolist]
    for sequence, expected, sampling in zip(
        sequences, logits.log_softmax(1), samplings, strict=True
    ):
        made = sequence.generation
        assert made.log_chance == pytest.approx(float(expected[sequence.ids[0]]))
        rivals = [rival.logprob for entry in made.logprobs for rival in entry.top]
        assert rivals == pytest.approx(expected.topk(sampling.logprobs or 0).values.tolist())


def test_a_row_whose_mask_fails_leaves_the_others_alone(runner, monkeypatch):
    failing, other = sequences_of(runner, [Sampling(constraint=ANY_OBJECT), Sampling()])
    monkeypatch.setattr(failing, "mask", lambda size: fitted(mask_of([size]), size))
    BatchSampler().extend([failing, other], logits := random_logits(2))
    assert "a token that the model does not have" in str(failing.generation.error)
    assert (failing.ids, other.ids) == ([], [int(logits[1].argmax())])
