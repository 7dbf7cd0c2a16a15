"""The estimate of memory, against real tensors and a published model's size."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from cfr_ray import Agent, Settings, SettingsError
from cfr_ray.config.values import with_values
from cfr_ray.methods.base import TrainingData, load_method
from cfr_ray.models import hardware, loading
from cfr_ray.models.loading import ModelLoader
from cfr_ray.models.memory import TrainingLoad
from tests import tiny

CPU, FLOAT32 = torch.device("cpu"), torch.float32
CHECKPOINTING = "train.gradient_checkpointing"


def saved_bytes(trainable, tokens):
    """What a row of so many tokens keeps for the backward pass, beside the weights."""
    own = {weight.untyped_storage().data_ptr() for weight in trainable.parameters()}
    saved, places = {}, torch.arange(tokens)

    def count(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        trainable([{"ids": 4 + places % 100, "learned": places > tokens - 3}])
    return sum(size for at, size in saved.items() if at not in own)


def test_llava_7b_is_refused_on_a_small_device_with_settings_that_fit(monkeypatch):
    monkeypatch.setattr(loading, "total_bytes", lambda device: 12 * 10**9)
    train = {"dtype": "bfloat16", "gradient_checkpointing": False}
    settings = Settings(backbone={"dtype": "bfloat16"}, train=train)
    kind, config = transformers.AutoModelForImageTextToText, transformers.LlavaConfig()
    footprint = ModelLoader(kind, config, settings.backbone).footprint(CPU)
    load = TrainingLoad(True, rows=100, shortest=600, longest=2000)
    with pytest.raises(SettingsError, match=r"at least 14\.1 GB to load.* has 12\.0 GB"):
        footprint.require_room(settings)
    with pytest.raises(SettingsError, match="to train") as refusal:
        footprint.require_room(settings, load)
    lines = [
        dict(re.findall(r"--set (\S+)=(\S+)", line)) for line in str(refusal.value).split("\n")
    ]
    assert {"train.gradient_checkpointing": "true", "backbone.quantize": "4bit"} in lines
    for advice in filter(None, lines):
        footprint.require_room(with_values(settings, advice), load)


@pytest.mark.parametrize("bits", [None, "8bit", "4bit"])
def test_the_estimate_is_below_and_near_what_training_holds(llava, bits):
    settings = Settings(
        backbone={"model": str(llava), "quantize": bits},
        train={"dtype": "float32", "gradient_checkpointing": False},
        expert={"rank": 4},
    )
    method = load_method(settings)
    footprint, model = method.footprint(CPU), method.runner(CPU).backbone.model
    weights = sum(weight.nbytes for weight in model.parameters())
    assert footprint.to_answer(settings) == pytest.approx(weights, rel=0.005)

    trainable = method.trainable(settings, TrainingData(None, True), CPU, torch.float32)
    trained = sum(weight.nbytes for weight in trainable.parameters() if weight.requires_grad)
    held = weights + 4 * trained + saved_bytes(trainable, 100)
    assert held / 3 < footprint.to_train(settings, TrainingLoad(True, 1, 100, 100)) < held


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_the_likely_bytes_of_a_token_are_near_what_the_backward_pass_keeps(llava, dropout):
    settings = Settings(
        backbone={"model": str(llava)},
        train={"dtype": "float32"},
        expert={"rank": 1, "dropout": dropout},
    )
    trainable = load_method(settings).trainable(settings, TrainingData(None, False), CPU, FLOAT32)
    trainable.end_to_end = True

    def kept(tokens, checkpointing):
        trainable.before_training(with_values(settings, {CHECKPOINTING: checkpointing}).train, 0)
        return saved_bytes(trainable, tokens)

    memory = trainable.pass_memory()
    per_token = (kept(200, False) - kept(100, False)) / 100
    assert 0.9 * per_token < memory.per_token < 1.6 * per_token
    assert (kept(200, True) - kept(100, True)) / 100 < per_token / 4


def test_learn_and_ask_refuse_before_they_read_any_weights(
    trained, llava, domains, tmp_path, monkeypatch
):
    monkeypatch.setattr(loading, "total_bytes", lambda device: 1000)
    empty = shutil.copytree(
        llava, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    overrides = {"backbone.model": empty, **tiny.LASTING}
    with pytest.raises(SettingsError, match=r"(?s)to train.*a smaller backbone\.model"):
        Agent(home=tmp_path / "home").learn(domains["bins"], config="cpu", overrides=overrides)
    with pytest.raises(SettingsError, match="to load"):
        Agent(home=trained.home).ask("what colour", tiny.png())


def test_auto_is_float16_on_a_card_without_bfloat16_unless_the_model_overflows(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    auto = hardware.inference_dtype("auto", torch.device("cuda"))
    llama, gemma = (
        ModelLoader(None, config, Settings().backbone)
        for config in (transformers.LlamaConfig(), transformers.Gemma3Config())
    )
    assert llama.safe_dtype(auto, "auto") == gemma.safe_dtype(auto, "float16") == torch.float16
    assert gemma.safe_dtype(auto, "auto") == torch.float32


def test_passes_leave_out_the_memory_that_a_server_holds(llava):
    settings = Settings(backbone={"model": str(llava)})
    card = replace(load_method(settings).footprint(CPU), on_gpu=True, capacity=80e9)
    alone, idle, again, shared = (
        card.for_passes(settings, True, free).room for free in (80e9, 79.4e9, 79e9, 30e9)
    )
    assert alone == idle == again > 60e9
    assert 25e9 < shared < 30e9
