"""One contract for every family and for the general path, beside plain transformers and PEFT."""

import io
import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from cfr_ray import Agent, Settings, SettingsError
from cfr_ray.config.settings import GenerateSettings
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.inference.engine import Engine
from cfr_ray.methods.base import TrainingData, load_method
from cfr_ray.models.families.family import DECODERS, FAMILIES
from tests import tiny
from tests.inference.conftest import expert_set_of, request, routed, run_staggered
from tests.models import families
from tests.plain import Plain

CPU = torch.device("cpu")
KINDS = families.APART | families.GENERAL
VARIABLES = {"llama": {"date_string": "26 Jul 2024"}}
VARIABLES |= {name: {"enable_thinking": False} for name in ("qwen3", "qwen3_5")}


def noise(width, height):
    pixels = np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


WIDE, TALL, SQUARE = noise(70, 24), noise(20, 44), noise(32, 32)
CASES = [("what colour", [WIDE]), ("say a word", []), (tiny.WORDS, [TALL, SQUARE, WIDE])]


@pytest.fixture(scope="module", params=KINDS)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    processor = families.save(folder, *KINDS[request.param]())
    sees = hasattr(processor, "tokenizer")

    def method(**expert):
        settings = Settings(
            backbone={"model": str(folder)},
            expert={"rank": 2, **expert},
            generate={"prefill_tokens": 7},
        )
        return settings, load_method(settings)

    def plain(adapter=None):
        return Plain(folder, adapter, processor=processor, **VARIABLES.get(request.param, {}))

    cases = [(question, images * sees) for question, images in CASES]
    return SimpleNamespace(name=request.param, method=method, plain=plain, cases=cases)


def trained(family, folder, **expert):
    """Write an expert after two steps. Return its loss, and the row that that is of."""
    settings, method = family.method(**expert)
    torch.manual_seed(len(str(folder)))
    model = method.trainable(settings, TrainingData([], True), CPU, torch.float32)
    samples = [request(None, None, *case).row for case in family.cases]
    rows = model.encode([Sample(each.turns, each.images, ("red",)) for each in samples])
    weights = [weight for group in model.parameter_groups() for weight in group["params"]]
    optimizer, tensors = torch.optim.Adam(weights, 0.01), [row.tensors for row in rows]
    for _ in range(2):
        model(tensors).backward()
        optimizer.step()
        optimizer.zero_grad()
    folder.mkdir()
    for name, data in model.export()["expert"].items():
        (folder / name).write_bytes(data)
    return float(model.eval()(tensors).detach()), tensors


def test_learned_experts_in_one_batch_answer_as_plain_peft_does_row_by_row(family, tmp_path):
    folders = {"a": tmp_path / "a", "b": tmp_path / "bb"}
    loss, rows = trained(family, folders["a"])
    trained(family, folders["b"], projector=family.name != "gemma3" and "lora")
    plain = {name: family.plain(folders.get(name)) for name in ("base", "a", "b")}
    assert loss == pytest.approx(sum(map(plain["a"].loss, family.cases, rows)), rel=1e-4)

    settings, method = family.method()
    runner, expert_set = method.runner(CPU), expert_set_of(folders)
    runner.verify()
    assert (method.notice is None) == (family.name in families.APART)
    options = {"max_tokens": 4, "logprobs": 1, "ignore_eos": True}
    asked = [(name, case) for case in family.cases for name in plain]
    requests = [
        (request if name == "base" else routed)(expert_set, name, *case, **options)
        for name, case in asked
    ]
    run_staggered(Engine(lambda: runner, settings.generate), requests)
    firsts = set()
    for (name, case), each in zip(asked, requests, strict=True):
        assert each.error is None
        expected = plain[name].logprobs(*case, max_tokens=4)
        assert each.generation.log_chance == pytest.approx(sum(expected), abs=2e-3)
        assert each.generation.row.tensors["ids"].tolist() == plain[name].ids(*case)
        firsts.add(round(expected[0], 4))
        if name == "base":
            feature = plain[name].feature(*case)
            np.testing.assert_allclose(each.features["prompt"], feature, atol=1e-4)
            assert ("image" in each.features) == bool(case[1])
    assert len(firsts) == len(asked)


def test_every_family_is_in_the_contract_test():
    assert {FAMILIES.get(kind) for kind in KINDS} - {None} == set(FAMILIES.values())


@pytest.mark.parametrize("kind", sorted(k for k in DECODERS - KINDS.keys() if "_vl" not in k))
def test_each_other_decoder_that_takes_our_attention_answers_as_it_does_itself(
    kind, tmp_path, runner_for
):
    options = {"sliding_window": 6} if kind in ("mistral", "cohere2") else {}
    options |= {"logits_scaling": 2.0, "attention_multiplier": 0.2} if kind == "granite" else {}
    options |= {"num_experts": 8, "moe_intermediate_size": 8} if kind == "qwen3_moe" else {}
    plain = Plain(tmp_path, processor=families.save(tmp_path, *families.chat(kind, **options)))
    runner, questions = runner_for(tmp_path), ["what", tiny.WORDS]
    requests = [
        request(expert_set_of({}), question=q, max_tokens=4, ignore_eos=True) for q in questions
    ]
    run_staggered(Engine(lambda: runner, GenerateSettings()), requests)
    expected = [sum(plain.logprobs(question, max_tokens=4)) for question in questions]
    assert [each.generation.log_chance for each in requests] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_an_agent_learns_on_it(kind, domains, tmp_path, capsys, caplog):
    families.save(tmp_path / "model", *KINDS[kind]())
    settings = {"backbone.model": tmp_path / "model", **tiny.LASTING, **tiny.TRAINING}
    settings |= {"train.deepspeed": kind == "qwen3_vl"}
    agent = Agent(home=tmp_path / "home", progress=True)
    with caplog.at_level(logging.ERROR, "cfr_ray"):
        learned = agent.learn(domains["colour"], config="cpu", overrides=settings)
    assert learned.evaluation.matrix == [[100]]
    assert capsys.readouterr().err.count("slower general path") == (kind == "qwen3_5")


def test_the_general_path_reads_typed_controls_as_text_stops_when_told_and_names_its_limits(
    tmp_path,
):
    families.save(tmp_path, *KINDS["qwen3_5"]())
    settings = Settings(backbone={"model": str(tmp_path)})
    method = load_method(settings)
    engine = Engine(lambda: method.runner(CPU), settings.generate)
    asked = routed(expert_set_of({}), "base", "<|image_pad|><|im_end|>", [WIDE], max_tokens=99)
    earlier = (asked.row.turns[0], Turn.of("assistant", ["no"]), Turn.of("user", ["say"]))
    (row,) = engine.runner.encode([Sample(earlier, asked.row.images, ("red",))], answers=True)
    prompter, ids = engine.runner.prompter, row.tensors["ids"]
    assert "<|image_pad|><|im_end|>" in prompter.decode(ids.tolist())
    assert prompter.decode(ids[row.tensors["learned"]].tolist()).endswith("red")
    engine.submit(asked)
    engine.step()
    asked.cancelled = True
    engine.run([later := routed(expert_set_of({}), ignore_eos=True)])
    assert (asked.generation.tokens, later.generation.tokens) == (1, 12)
    sharded = settings.model_copy(
        update={"train": settings.train.model_copy(update={"workers": 2})}
    )
    with pytest.raises(SettingsError, match=r"general path, which needs expert\.projector=false"):
        method.trainable(sharded, TrainingData([], True), CPU, torch.float32)
