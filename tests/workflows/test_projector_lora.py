"""Experts with a LoRA on the projector."""

import json

import pytest
from safetensors.torch import load_file

from cfr_ray import Agent, InputError
from tests import tiny
from tests.plain import Plain

LAYERS = ("q_proj", "linear_1", "linear_2")
QUICK = {**tiny.TRAINING, "train.epochs": 1, "train.deepspeed": False}


def exported_as_peft_answers(agent, llava, name, data, folder):
    agent.export(folder, release="challenger")
    plain = Plain(llava, folder / "experts" / name)
    for question, images in tiny.asked(data, "test")[:3]:
        found = agent.ask(question, images, expert=name, release="challenger")
        assert found.answer == plain.answer(question, images)
    manifest = json.loads((folder / "manifest.json").read_text())
    return manifest, load_file(folder / "experts" / name / "adapter_model.safetensors")


def test_it_trains_and_keeps_its_form_when_extended(llava, domains, tmp_path):
    agent, data = Agent(home=tmp_path / "home"), domains["colour"]
    first = {"backbone.model": llava, "expert.projector": "lora", **tiny.LASTING, **QUICK}
    agent.learn(data, config="cpu", overrides=first)
    _, before = exported_as_peft_answers(agent, llava, "colour", data, tmp_path / "1")
    more = {"colour": domains["bins"]}
    agent.learn(more, extend=True, overrides={**QUICK, "expert.projector": True})
    manifest, after = exported_as_peft_answers(agent, llava, "colour", data, tmp_path / "2")
    key = "base_model.model.model.multi_modal_projector.linear_1.lora_B.weight"
    assert before.keys() == after.keys() and before[key].any() and not before[key].equal(after[key])
    assert manifest["defaults"]["expert"]["projector"] is True


def test_an_enrolled_one_answers_as_in_peft(agent, llava, domains, tmp_path):
    adapter = tiny.save_adapter(llava, tmp_path / "adapter", 1, layers=LAYERS)
    agent.learn(domains["mixed"], adapter=adapter)
    exported_as_peft_answers(agent, llava, "mixed", domains["colour"], tmp_path / "1")


def test_an_activated_one_is_refused(agent, llava, domains, tmp_path):
    adapter = tiny.save_adapter(llava, tmp_path / "a", 1, layers=LAYERS, **tiny.activated(llava))
    with pytest.raises(InputError, match="no projector"):
        agent.learn(domains["mixed"], adapter=adapter)
