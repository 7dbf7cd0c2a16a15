"""Adapters that other programs trained."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from cfr_ray import InputError
from tests import tiny
from tests.plain import Plain

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def adapter(llava, tmp_path):
    return tiny.save_adapter(llava, tmp_path / "adapter", 1, projector=True)


def rename(folder, old, new):
    weights = load_file(folder / WEIGHTS)
    save_file({re.sub(old, new, key): value for key, value in weights.items()}, folder / WEIGHTS)


def as_before_transformers_4_52(folder):
    rename(folder, r"model\.model\.language_model\.", "model.language_model.model.")
    rename(folder, r"model\.model\.multi_modal", "model.multi_modal")


def as_llavas_own_code_saves_it(folder):
    rename(folder, r"language_model\.", "")
    rename(
        folder, r"multi_modal_projector\.linear_(\d)", lambda m: f"mm_projector.{2 * int(m[1]) - 2}"
    )
    weights = load_file(folder / WEIGHTS)
    others = {key: weights.pop(key) for key in list(weights) if "projector" in key}
    torch.save(others, folder / "non_lora_trainables.bin")
    torch.save(weights, folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


@pytest.mark.parametrize("respell", [as_before_transformers_4_52, as_llavas_own_code_saves_it])
def test_older_names_answer_as_peft_does(agent, llava, adapter, domains, respell, tmp_path):
    asked = tiny.asked(domains["colour"], "test")[:3]
    expected = [Plain(llava, adapter).answer(*each) for each in asked]
    respell(adapter)
    released = agent.learn({"new": domains["mixed"]}, adapter=adapter)
    assert "made for" not in str(released.warnings)
    answers = [agent.ask(q, *images, expert="new", release=3).answer for q, images in asked]
    assert answers == expected
    agent.export(tmp_path / "out", release=3)
    assert [Plain(llava, tmp_path / "out/experts/new").answer(*each) for each in asked] == expected


def test_an_adapter_for_another_base_of_the_same_shape_is_warned_of(agent, llava, adapter, domains):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "a/b"}))
    warning = agent.learn(domains["mixed"], adapter=adapter).warnings[0]
    assert "a/b" in warning and str(llava) in warning


def test_lora_in_the_vision_tower_is_refused_with_the_reason(agent, adapter, domains):
    rename(adapter, r"language_model\.layers\.1", "vision_tower.encoder.layers.1")
    with pytest.raises(InputError, match=r"LoRA in the vision tower.*all experts must share it"):
        agent.learn(domains["mixed"], adapter=adapter)


def test_a_pickle_that_holds_more_than_weights_is_not_run(agent, adapter, domains, tmp_path):
    class Writes:
        def __reduce__(self):
            return open, (str(tmp_path / "written"), "w")

    torch.save({"weight": Writes()}, adapter / "non_lora_trainables.bin")
    with pytest.raises(InputError, match=r"non_lora_trainables\.bin .* more than weights"):
        agent.learn(domains["mixed"], adapter=adapter)
    assert not (tmp_path / "written").exists()
