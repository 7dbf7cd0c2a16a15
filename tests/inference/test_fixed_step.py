"""The fixed-shape step beside the plain one: uncaptured, with stand-ins for a GPU, and on one."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from cfr_ray import Settings
from cfr_ray.data.weights import Weights
from cfr_ray.inference import paged_attention
from cfr_ray.inference.engine import Engine
from cfr_ray.methods.base import load_method
from cfr_ray.methods.lora.experts import CUE_KEY
from cfr_ray.methods.lora.runner import LoraRunner
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.families.family import DECODERS
from cfr_ray.models.peft_files import CONFIG_FILE, WEIGHTS_FILE
from cfr_ray.routing.router import Route
from tests import tiny
from tests.inference.conftest import expert_set_of, routed, run_staggered
from tests.inference.stand_in_device import MetaDevice, RecordedGraphs
from tests.models import families

NONE = expert_set_of({})
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=ON_GPU)]
OPTIONS = {"mistral": {"sliding_window": 6}, "cohere2": {"sliding_window": 6}}
OPTIONS |= {"qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 8}}
OTHER_DECODERS = sorted(kind for kind in DECODERS - families.APART.keys() if "_vl" not in kind)


def load(folder, device="cpu", backbone=None, **sections):
    backbone = {"model": str(folder), "dtype": "float32", **(backbone or {})}
    return load_method(Settings(backbone=backbone, **sections)).runner(torch.device(device))


def engine_of(runner, *, fixed_shapes, graphs=None):
    """With a new cache."""
    vars(runner).pop("batch", None)
    runner.fixed_shapes = fixed_shapes
    if graphs:
        runner.batch.fixed._graphs = graphs
    return Engine(lambda: runner, runner.settings.generate)


def random_expert(runner, rank, *, every=1, spread=0.1, **config):
    chance, tensors = torch.Generator().manual_seed(rank), {}
    for name, layer in [*runner.backbone.linear_layers().items()][::every]:
        for half, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))):
            tensors[f"{name}.lora_{half}.weight"] = spread * torch.randn(shape, generator=chance)
    config = json.dumps({"r": rank, "lora_alpha": rank, **config}).encode()
    files = {CONFIG_FILE: config, WEIGHTS_FILE: safetensors.torch.save(tensors)}
    return Weights(f"{rank} {spread}", files.copy)


def requests_for(experts, mixes, images=()):
    """They differ in length, so the batch shrinks, and some answers cross a page's end."""
    expert_set, requests = replace(NONE, experts=experts), []
    for number, mix in enumerate(mixes):
        question = " ".join(tiny.WORDS.split()[number : 1 + 4 * number])
        options = {"max_tokens": 5 + number % 3, "ignore_eos": True}
        requests.append(routed(expert_set, "base", question, images[: number % 2], **options))
        requests[-1].route = Route(mix, {}, 0.0)
    return requests


def mixed_requests(runner):
    """Experts of three ranks, one on some layers and one activated, and a blend."""
    experts = {"a": random_expert(runner, 2), "b": random_expert(runner, 5, every=3)}
    experts["late"] = random_expert(runner, 3, **{CUE_KEY: [0, 0]})
    mixes = [{"a": 1.0}, {"b": 1.0}, {}, {"a": 0.3, "b": 0.7}, {"late": 1.0}]
    return requests_for(experts, mixes, [tiny.png()] * bool(runner.backbone.projector_name))


def answers(engine, requests):
    run_staggered(engine, requests)
    assert [each.error for each in requests] == [None] * len(requests)
    return [(each.generation.text, each.generation.log_chance) for each in requests]


def assert_same(found, expected):
    assert found == [(text, pytest.approx(chance, abs=1e-3)) for text, chance in expected]


def assert_replays_answer_as_the_plain_step(runner):
    expected = answers(engine_of(runner, fixed_shapes=False), mixed_requests(runner))
    graphs = RecordedGraphs() if runner.backbone.device.type == "cpu" else None
    engine = engine_of(runner, fixed_shapes=True, graphs=graphs)
    for _ in range(2):  # The second time, the graphs have been checked, and answer alone.
        assert_same(answers(engine, mixed_requests(runner)), expected)
    assert runner.problem is None and runner.batch.fixed.is_trusted


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [*families.APART, *OTHER_DECODERS])
def test_every_fast_family_answers_as_with_the_plain_step(kind, device, tmp_path):
    if device == "cuda" and kind in ("mixtral", "qwen3_moe"):
        pytest.skip("In float32, torch's grouped product reads its offsets on the host.")
    make = families.APART.get(kind) or (lambda: families.chat(kind, **OPTIONS.get(kind, {})))
    families.save(tmp_path, *make())
    runner = load(tmp_path, device)
    for name, weight in runner.model.decoder.named_parameters():
        if "norm" in name:  # They all begin as the identity, which would hide a wrong fusion.
            weight.add_(0.2 * torch.randn_like(weight))
    assert_replays_answer_as_the_plain_step(runner)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_with_dynamic_rope_is_captured(device, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    families.save(tmp_path, *families.chat("qwen2", rope_parameters=rope))
    assert_replays_answer_as_the_plain_step(load(tmp_path, device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_quantised_layers_answer_as_with_the_plain_step(bits, device, tmp_path):
    families.save(tmp_path, *families.chat("llama", hidden_size=64, head_dim=16))
    assert_replays_answer_as_the_plain_step(load(tmp_path, device, {"quantize": bits}))


@pytest.mark.parametrize("device", DEVICES)
def test_experts_come_and_go_with_no_new_capture(llava, device):
    runner = load(llava, device, expert={"rank": 4}, generate={"max_experts": 2})
    experts = {str(rank): random_expert(runner, rank, every=1 + rank % 2) for rank in range(1, 8)}
    pairs = [[{first: 1.0}, {second: 1.0}] for first, second in ("35", "26", "17", "41", "35")]

    def answered(engine):
        return [each for pair in pairs for each in answers(engine, requests_for(experts, pair))]

    expected = answered(engine_of(runner, fixed_shapes=False))
    graphs = RecordedGraphs() if device == "cpu" else None
    assert_same(answered(engine_of(runner, fixed_shapes=True, graphs=graphs)), expected)
    assert runner.problem is None and sorted(runner.batch.fixed._passes) == [1, 2]
    assert graphs is None or (graphs.captures == 2 and graphs.replays >= 4 * len(pairs))


@pytest.mark.parametrize("odd", [{"rank": 9}, {"rank": 2, "spread": float("nan")}])
def test_an_expert_that_is_too_wide_or_not_finite_takes_the_plain_step_and_harms_no_other(
    llava, odd
):
    runner = load(llava, expert={"rank": 4}, generate={"max_experts": 2})
    experts = {"odd": random_expert(runner, **odd), "a": random_expert(runner, 3)}

    def answered(engine):
        engine.run([first := requests_for(experts, [{"odd": 1.0}])[0]])
        return first.generation.text, answers(engine, requests_for(experts, [{"a": 1.0}, {}]))

    text, expected = answered(engine_of(runner, fixed_shapes=False))
    found = answered(engine_of(runner, fixed_shapes=True))
    assert found[0] == text and runner.batch.fixed.is_trusted
    assert_same(found[1], expected)


def test_padding_rows_write_only_to_the_spare_page(llava):
    engine = engine_of(runner := load(llava), fixed_shapes=True)
    for word in ("say", "what", "how"):
        engine.submit(routed(NONE, "base", word, ignore_eos=True))
    engine.step()
    slots = runner.batch.cache._pool[0].flatten(0, 1)
    with torch.inference_mode():
        # Reused memory may hold the very values that the step is about to write.
        before = slots.fill_(1).clone()
    expected = [each.cached.slot(each.cached.read) for each in runner.batch._answers]
    engine.step()
    changed = (slots != before).flatten(1).any(1).nonzero()[:, 0].tolist()
    assert changed == [*sorted(expected), 16 * runner.batch.cache.pages.count]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", ["gave other results", "failed (RuntimeError"])
def test_a_graph_that_is_wrong_or_fails_gives_way_to_the_plain_step(
    llava, fault, device, monkeypatch
):
    runner, attend = load(llava, device), paged_attention.Decoding.attend
    expected = answers(engine_of(runner, fixed_shapes=False), mixed_requests(runner))

    def faulty(self, layer):
        out = attend(self, layer)
        return out * out.sum().item() if fault.startswith("failed") else -out

    monkeypatch.setattr(paged_attention.Decoding, "attend", faulty)
    graphs = RecordedGraphs() if device == "cpu" else None
    engine = engine_of(runner, fixed_shapes=True, graphs=graphs)
    assert_same(answers(engine, mixed_requests(runner)), expected)
    assert fault in engine.problem


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_replay_in_half_precision_passes_its_check(llava, device):
    runner = load(llava, device, {"dtype": "auto"})
    answers(engine_of(runner, fixed_shapes=True), mixed_requests(runner))
    assert runner.batch.fixed.is_trusted


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3_text"])
def test_a_whole_step_keeps_to_the_device_and_the_host_reads_once(kind, tmp_path):
    families.save(tmp_path, *families.APART[kind]())
    loaded = load(tmp_path)
    model = type(loaded.backbone.model).from_pretrained(tmp_path).to("meta")
    runner = LoraRunner(loaded.settings, loaded.prompter, Backbone(kind, model))
    runner.fixed_shapes = True
    mix = ((random_expert(runner, 2), 0.5), (random_expert(runner, 3), 0.5))
    samplings = [
        {"logprobs": 2},
        {"temperature": 0.7, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.2},
        {"temperature": 1.0, "top_k": 5, "presence_penalty": 1.0, "logit_bias": ((9, 1.0),)},
    ]
    requests = [routed(NONE, ignore_eos=True, **sampling) for sampling in samplings]
    generations = [runner.prepare(each.row, mix, each.sampling) for each in requests]
    with MetaDevice() as device:
        assert all(map(runner.admit, generations))
        while min(each.tokens for each in generations) < 2:  # Past the prompts and the check.
            runner.step(512)
            assert [each.error for each in generations] == [None] * 3
        before, device.reads = [each.tokens for each in generations], 0
        runner.step(512)
    assert [each.tokens - 1 for each in generations] == before
    assert (device.reads, runner.problem) == (1, None)


def test_only_a_prompt_with_a_cached_prefix_gets_a_mask(llava, monkeypatch):
    masks, attend = [], paged_attention.scaled_dot_product_attention

    def recording(query, key, value, mask=None, **options):
        masks.append(mask is not None)
        return attend(query, key, value, mask, **options)

    monkeypatch.setattr(paged_attention, "scaled_dot_product_attention", recording)
    engine = engine_of(load(llava), fixed_shapes=False)
    for has_prefix in (False, True):
        masks.clear()
        engine.run([asked := routed(NONE, "base", tiny.WORDS, max_tokens=1)])
        assert set(masks) == {has_prefix} == {asked.generation.cached_tokens > 0}
