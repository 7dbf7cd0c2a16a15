"""Agents on a quantised backbone, and in float16."""

import sys

import pytest
import torch

from cfr_ray import Agent, SettingsError
from cfr_ray.config.requested import RequestedSettings
from cfr_ray.methods.lora import method
from cfr_ray.models import quantizing
from tests import tiny
from tests.plain import Plain


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_quantised_agent_answers_as_transformers_and_peft_do(llava, domains, tmp_path, bits):
    agent, out = Agent(home=tmp_path / "home"), tmp_path / "out"
    overrides = {**tiny.LASTING, **tiny.TRAINING, "backbone.model": llava, "train.max_steps": 2}
    overrides |= {"backbone.quantize": bits, "expert.projector": False}
    agent.learn(domains["colour"], config="cpu", overrides=overrides)
    agent.promote(1)
    exported = agent.export(out, target="vllm")
    assert any("at full size" in note for note in exported.vllm.notes)

    asked = [("what colour", [tiny.png()]), ("which bin is this", []), ("say", [tiny.png("blue")])]
    rows = [{"question": question, "images": images} for question, images in asked]
    found = [row["answer"] for row in agent.predict(rows, expert="colour", force=True)]
    rounded, exact = (Plain(llava, out / "experts/colour", bits=each) for each in (bits, None))
    assert found == [rounded.answer(*each) for each in asked]
    assert bits == "8bit" or found != [exact.answer(*each) for each in asked]


def test_quantising_is_refused_where_it_cannot_work(llava, runner_for, monkeypatch):
    with pytest.raises(SettingsError, match=r"Set train\.zero_stage=2"):
        RequestedSettings.of(None, {"backbone.quantize": "4bit", "train.zero_stage": 3})
    with pytest.raises(SettingsError, match="LEAR has no language model"):
        RequestedSettings.of("cpu-lear", {"backbone.quantize": "4bit"})
    monkeypatch.setattr(quantizing, "find_spec", lambda name: None)
    with pytest.raises(SettingsError, match=r"pip install '\.\[quantize\]'"):
        runner_for(llava, {"quantize": "8bit"})


def test_importing_bitsandbytes_gives_it_no_way_to_fetch_code(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    quantizing.import_bitsandbytes()
    assert sys.modules["bitsandbytes"].get_kernel is None
    from kernels import get_kernel  # noqa: F401


def test_an_agent_learned_in_float32_routes_and_answers_where_auto_is_float16(
    trained, domains, monkeypatch
):
    def predict():
        rows = (Agent(home=trained.home).predict(domains[d] / "test.jsonl") for d in names)
        return [(row["expert"], row["answer"]) for each in rows for row in each]

    names, asked = ("bins", "colour"), []
    before = predict()
    monkeypatch.setattr(method, "inference_dtype", lambda *a: asked.append(a) or torch.float16)
    assert predict() == before and asked
