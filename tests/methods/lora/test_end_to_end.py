"""The GPU's way of training, run on a CPU, beside plain transformers and PEFT."""

from functools import partial
from itertools import pairwise

import peft
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from cfr_ray import Settings
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample, question_sample
from cfr_ray.methods.base import TrainingData, load_method
from cfr_ray.models import row_attention
from cfr_ray.training import layers
from tests import tiny
from tests.models import families
from tests.models.test_families import CASES, VARIABLES
from tests.plain import Plain
from tests.test_gpu import gpu

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def saved(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            made[name] = folder, families.save(folder, *families.APART[name]())
        return made[name]

    return saved


@pytest.fixture
def flash(monkeypatch):
    """Give torch's flash operators a CPU kernel that is written from their documentation."""

    def attend(query, key, value, bounds, longest, scale, left, right):
        assert bounds.dtype == torch.int32 and longest == bounds.diff().max() and right == 0
        group, outs = query.shape[1] // key.shape[1], []
        for start, end in pairwise(bounds.tolist()):
            keys, values = (each[start:end].repeat_interleave(group, 1) for each in (key, value))
            scores = torch.einsum("qhd,khd->hqk", query[start:end], keys) * scale
            sees = torch.ones(end - start, end - start, dtype=torch.bool).tril()
            weights = scores.masked_fill(~(sees.triu(-left) if left >= 0 else sees), -torch.inf)
            outs.append(torch.einsum("hqk,khd->qhd", weights.softmax(2), values))
        return torch.cat(outs)

    def options(given):
        return given["scale"], given["window_size_left"], given["window_size_right"]

    def forward(query, key, value, bounds, _, longest, *unused, **given):
        calls.append(len(bounds) - 1)
        out = attend(query, key, value, bounds, longest, *options(given))
        return out, query.new_zeros(query.shape[1], len(query)), *torch.zeros(3, 1)

    def backward(gradient, query, key, value, out, lse, bounds, _, longest, *unused, **given):
        def run(*states):
            return attend(*states, bounds, longest, *options(given))

        return tuple(
            each.contiguous() for each in torch.func.vjp(run, query, key, value)[1](gradient)
        )

    calls, library = [], torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    monkeypatch.setattr(row_attention, "takes_flash", lambda config, like: True)
    yield calls
    library._destroy()


def trainable(folder, device=CPU, dtype=torch.float32, expert=None, **train):
    settings = Settings(
        backbone={"model": str(folder)}, expert={"rank": 2, **(expert or {})}, train=train
    )
    torch.manual_seed(0)
    model = load_method(settings).trainable(settings, TrainingData([], True), device, dtype)
    for name, weight in model.named_parameters():
        if "lora_" in name:  # B starts at zero, where A would have no gradient.
            weight.data.copy_(torch.randn(weight.shape) / 10)
    model.before_training(settings.train, 0)
    model.end_to_end = True
    return model


def rows_of(model, cases):
    asked = [question_sample(text, [Picture("a", i) for i in images]) for text, images in cases]
    samples = [Sample(each.turns, each.images, ("red",)) for each in asked]
    return [row.tensors for row in model.encode(samples)]


def loss_and_gradients(model, loss):
    """The gradients are in the order of the weights' names within the decoder or projector."""
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
    names = sorted(trained, key=lambda n: ("lora_" in n, n.rpartition("layers.")[2]))
    gradients = torch.autograd.grad(loss, [trained[name] for name in names], materialize_grads=True)
    return loss.detach().cpu(), [each.cpu() for each in gradients]


def assert_as_plain_peft(name, folders, tmp_path, **train):
    folder, processor = folders(name)
    model = trainable(folder, **train)
    cases = [(text, images * hasattr(processor, "tokenizer")) for text, images in CASES]
    rows = rows_of(model, cases)
    for file, content in model.export()["expert"].items():
        (tmp_path / file).write_bytes(content)
    plain = Plain(folder, processor=processor, **VARIABLES.get(name, {}))
    adapted = peft.PeftModel.from_pretrained(plain.model, tmp_path, is_trainable=True)
    losses = []
    for case, row in zip(cases, rows, strict=True):
        inputs = dict(plain.inputs(*case))
        answer = row["ids"][None, inputs["input_ids"].shape[1] :]
        fills = {"input_ids": answer, "attention_mask": torch.ones_like(answer)}
        for key in inputs.keys() & {*fills, "token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.cat([inputs[key], fills.get(key, torch.zeros_like(answer))], 1)
        logits = adapted(**inputs, use_cache=False).logits[0, -answer.shape[1] - 1 : -1]
        losses.append(cross_entropy(logits, answer[0], reduction="sum"))
    found, expected = (
        loss_and_gradients(model, model(rows)),
        loss_and_gradients(adapted, sum(losses)),
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", families.APART)
def test_rows_end_to_end_have_the_loss_and_gradients_of_each_row_alone(name, folders, tmp_path):
    assert_as_plain_peft(name, folders, tmp_path)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3_text"])
def test_so_they_have_with_the_flash_kernel_and_checkpointing(name, folders, tmp_path, flash):
    assert_as_plain_peft(name, folders, tmp_path, gradient_checkpointing=True)
    assert flash == [3] * 4  # One call for all rows in each of two layers, and again backwards.


def test_an_expert_for_answers_alone_acts_from_each_rows_own_answer(llava):
    model = trainable(llava, expert={"scope": "answer"})
    rows = rows_of(model, [("what colour", [tiny.png()]), ("say", [])])
    found = loss_and_gradients(model, model(rows))
    model = trainable(llava, expert={"scope": "answer"})
    model.end_to_end = False
    torch.testing.assert_close(found, loss_and_gradients(model, model(rows)), rtol=1e-4, atol=1e-5)


def text_rows(*lengths):
    return [{"ids": 9 + torch.arange(n) % 7, "learned": torch.arange(n) > n - 3} for n in lengths]


@pytest.mark.parametrize("with_flash", [True, False])
def test_a_pass_reads_nothing_back_and_makes_nothing_that_grows_with_the_packs_square(
    with_flash, folders, monkeypatch
):
    """A tensor on the meta device has no values, and most operators refuse a CPU tensor with it."""

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                shapes.add(result.shape)
            return result

    monkeypatch.setattr(row_attention, "takes_flash", lambda config, like: with_flash)
    model, shapes = trainable(folders("gemma3_text")[0]).to("meta"), set()
    with Sizes():
        model(text_rows(400, 30, 571)).backward()
    assert max(shape.count(1001) for shape in shapes) == 1
    assert not any(3 * 571 in shape or shape[:2] == (3, 571) for shape in shapes)


def test_layers_compile_once_for_all_lengths_and_row_counts(flash, folders, monkeypatch):
    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    graphs = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    compiled, plain = (trainable(folders("qwen3_vl")[0], compile=each) for each in (True, False))
    compiled(text_rows(12, 9)).backward()
    at_first = len(graphs)
    assert 0 < at_first <= 2  # The first layer's input needs no gradient.
    checkpointed = compiled._train.model_copy(update={"gradient_checkpointing": True})
    for lengths in [(40,), (5, 6, 30), (17, 4, 4, 9, 100)]:
        rows = text_rows(*lengths)
        found, expected = (loss_and_gradients(model, model(rows)) for model in (compiled, plain))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        compiled._train = checkpointed
    compiled.eval()(rows)
    assert len(graphs) == at_first


def test_only_a_long_run_on_a_gpu_with_a_compiler_is_compiled(folders, monkeypatch):
    blocks = trainable(folders("llama")[0])._layers
    monkeypatch.setattr(layers, "find_spec", lambda name: True)
    monkeypatch.setenv("CC", "gcc")
    assert blocks.repay_compiling(10**13, CUDA)
    assert not blocks.repay_compiling(10**6, CUDA) and not blocks.repay_compiling(10**13, CPU)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", "")
    assert not blocks.repay_compiling(10**13, CUDA)


@gpu
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "gemma3_text"])
def test_a_gpu_in_bfloat16_follows_the_cpu(name, compiles, folders):
    folder, processor = folders(name)
    exact, half = trainable(folder), trainable(folder, CUDA, torch.bfloat16, compile=compiles)
    rows = rows_of(exact, [(t, images * hasattr(processor, "tokenizer")) for t, images in CASES])
    with torch.autocast("cuda", torch.bfloat16):
        loss = half(rows)
    found, expected = loss_and_gradients(half, loss), loss_and_gradients(exact, exact(rows))
    assert float(found[0]) == pytest.approx(float(expected[0]), rel=0.05)
    flat = (torch.cat([each.float().flatten() for each in side[1]]) for side in (found, expected))
    assert torch.cosine_similarity(*flat, dim=0) > 0.98
