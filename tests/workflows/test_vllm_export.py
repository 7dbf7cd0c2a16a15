"""`cfr export --for vllm`."""

import json
import shlex
import shutil

import pytest
import torch
import transformers
from openai import OpenAI
from safetensors.torch import save

from cfr_ray import Agent, InputError, Settings
from cfr_ray.cli.display import show
from cfr_ray.data.sample import Sample, Turn
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.models.vllm_support import VllmSupport
from tests import tiny
from tests.vllm_stand_in import VllmStandIn

LAYER = "model.language_model.layers.0.self_attn.q_proj"
PROJECTOR = "model.multi_modal_projector.linear_1"
SYSTEM = 'Say "é" {{ 1 + 1 }} %}\n\\n 😀'


def adapter_files(layer=LAYER, **options):
    weights = {f"base_model.model.{layer}.lora_{half}.weight": torch.ones(1, 1) for half in "AB"}
    config = json.dumps({"r": 4, "lora_alpha": 8} | options).encode()
    return {"adapter_config.json": config, "adapter_model.safetensors": save(weights)}


def test_the_printed_command_serves_the_answers_that_we_give(llava, domains, tmp_path, capsys):
    agent, layers = Agent(home=tmp_path / "home"), ("q_proj", "linear_1", "linear_2")
    adapter = tiny.save_adapter(llava, tmp_path / "adapter", 1, rank=20, layers=layers)
    first = {"backbone.model": llava, "backbone.system": SYSTEM, **tiny.LASTING}
    agent.learn(domains["colour"], adapter=adapter, config="cpu", overrides=first)
    agent.learn(domains["bins"], overrides={"expert.kind": "head"})
    result = agent.export(tmp_path / "it's here, $HOME", release=2, target="vllm")
    show(result)
    printed = capsys.readouterr().out
    assert "left to `serve`: bins" in printed and result.vllm.command in printed
    assert "--max-lora-rank 32" in result.vllm.command and "images before" in printed
    with VllmStandIn.from_command(result.vllm.command) as vllm:
        client = OpenAI(base_url=f"{vllm.url}/v1", api_key="unused")
        assert list(vllm.adapters) == ["colour"]
        for question, images in tiny.asked(domains["colour"], "test")[:3]:
            messages = tiny.user(question, *images)
            messages[0]["content"].reverse()  # The image goes first, as the output says.
            reply = client.chat.completions.create(model="colour", messages=messages, max_tokens=6)
            ours = agent.ask(messages, expert="colour", release=2)
            assert reply.choices[0].message.content.strip() == ours.answer
    behind = VllmStandIn.from_command(result.vllm.upstream_command)
    assert behind.runtime_loading and behind.enable_tower_connector_lora
    assert "--lora-modules" not in shlex.split(result.vllm.upstream_command)


def exported(model, domain, folder, **backbone):
    agent = Agent(home=folder / "home")
    adapter = tiny.save_adapter(model, folder / "adapter", 1)
    first = {f"backbone.{key}": value for key, value in (backbone | {"model": model}).items()}
    agent.learn(domain, adapter=adapter, config="cpu", overrides=first | tiny.LASTING)
    return agent.export(folder / "out", release=1, target="vllm")


@pytest.mark.parametrize("named", [False, True], ids=["one template", "named templates"])
def test_vllm_alone_gets_the_prompts_of_training(tmp_path, named):
    model = tiny.save_chat_model(tmp_path / "model", "Qwen3Config", head_dim=8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    template = tiny.CHAT_TEMPLATE + "{% if enable_thinking is false %}no{% endif %}\n"
    tokenizer.chat_template = {"default": template, "tool_use": "?"} if named else template
    tokenizer.save_pretrained(model)
    rows = [{"question": f"say {word}", "answer": word} for word in tiny.WORDS.split()]
    command = exported(model, {"words": rows}, tmp_path, system=SYSTEM).vllm.command
    vllm = VllmStandIn.from_command(command)
    ours = Prompter(Settings(backbone={"model": str(model), "system": SYSTEM}).backbone)
    for turns in ([("user", "say")], [("system", "red"), ("user", "say")]):
        messages = [{"role": role, "content": text} for role, text in turns]
        sample = Sample(tuple(Turn.of(role, [text]) for role, text in turns))
        there = vllm._chat_inputs({"messages": messages})["input_ids"][0].tolist()
        assert there == ours.prompt_ids(sample)


def test_padded_images_need_our_server_and_mistrals_own_files_are_passed_over(
    llava, domains, tmp_path, capsys
):
    model = shutil.copytree(llava, tmp_path / "model")
    result = exported(model, domains["colour"], tmp_path, pad_images=True)
    show(result)
    printed = capsys.readouterr().out
    assert result.vllm.command is None and printed.count("vllm serve") == 1
    assert "backbone.pad_images" in printed
    (model / "consolidated.safetensors").touch()
    VllmStandIn.from_command(behind := result.vllm.upstream_command)
    with pytest.raises(AssertionError, match="Mistral's own files"):
        VllmStandIn.from_command(behind.replace("--load-format hf", ""))


def test_every_unfit_expert_is_named_and_nothing_is_written(trained, tmp_path):
    with pytest.raises(InputError, match=r"(?s)bins: .*projector=lora.*colour: .*projector=lora"):
        trained.export(tmp_path / "out", target="vllm")
    with pytest.raises(InputError, match="vllm only"):
        trained.export(tmp_path / "out", target="other")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (adapter_files(alora_invocation_tokens=[5]), "expert.scope=all"),
        (adapter_files(r=513), "expert.rank=512"),
        (adapter_files(bias="all"), "bias=all"),
        (adapter_files(init_lora_weights="pissa"), "init_lora_weights=pissa"),
        (adapter_files("model.language_model.project_in"), "project_in"),
        (adapter_files("model.multi_modal_projector.linear_3"), "linear_3"),
        ({"head.safetensors": b""}, "no LoRA adapter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_the_reason(llava, files, reason):
    assert reason in VllmSupport(Settings(backbone={"model": str(llava)})).refusal(files)


def test_what_vllm_takes_depends_on_the_family(chat_model, tmp_path):
    internvl = VllmSupport(Settings(backbone={"model": str(tiny.save_internvl(tmp_path))}))
    assert internvl.refusal(adapter_files()) is None
    assert "expert.projector=false" in internvl.refusal(adapter_files(PROJECTOR))
    assert "expert.projector=false" in internvl.refusal(adapter_files(modules_to_save=["a"]))
    text = VllmSupport(Settings(backbone={"model": str(chat_model)}))
    assert text.refusal(adapter_files("model.layers.0.mlp.up_proj")) is None
    with pytest.raises(InputError, match="vLLM cannot run LEAR"):
        VllmSupport(Settings(method="lear", router={"reject_rate": 0}))
