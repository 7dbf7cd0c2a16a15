"""Exporting a release for vLLM, with the commands that serve it there."""

import json
import shlex
from pathlib import Path
from typing import Any

from cfr_ray.data.sample import MAX_IMAGES, Sample, Turn
from cfr_ray.errors import InputError
from cfr_ray.models.hub import hub_revision
from cfr_ray.models.peft_files import CONFIG_FILE, has_projector_lora
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.models.vllm_support import RANKS, VllmSupport
from cfr_ray.registry.export import write_export
from cfr_ray.registry.manifest import Release
from cfr_ray.results import VllmCommands

_TEMPLATE_FILE = "chat_template.jinja"
_UPSTREAM_VARIABLES = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 VLLM_MAX_STOP_STRINGS=16"
"""Our API takes 16 stop strings, and vLLM takes 4 by default."""


def export_for_vllm(release: Release, agent: str, folder: Path) -> VllmCommands:
    """Write the export, and return the commands that serve it.

    Raises InputError with every expert that vLLM cannot run, and then writes nothing.
    """
    manifest, settings = release.manifest, release.manifest.settings
    support = VllmSupport(settings)
    ranks, refusals, on_projector = {}, [], False
    for domain in (domain for domain in manifest.domains if not domain.by_head):
        files = release.expert(domain).read()
        if refusal := support.refusal(files):
            refusals.append(f"{domain.name}: {refusal}")
        else:
            ranks[domain.name] = json.loads(files[CONFIG_FILE])["r"]
            on_projector |= has_projector_lora(files)
    if refusals:
        title = f"vLLM cannot run release {release.number}, so nothing was written."
        raise InputError("\n".join([title, *refusals]))

    prompter = Prompter(settings.backbone)
    backbone, most = _backbone_arguments(prompter), settings.generate.max_experts
    alone = [*backbone, *_request_defaults(prompter, folder)]
    if ranks:
        alone += _lora_arguments(max(ranks.values()), min(len(ranks), most), on_projector)
        alone += ["--max-cpu-loras", str(len(ranks)), "--lora-modules"]
        alone += [_module(name, folder / "experts" / name) for name in ranks]
    # Later releases load into the same server, so it has room for their experts too.
    rank = max([*ranks.values(), min(manifest.defaults.expert.rank, RANKS[-1])])
    behind = [*backbone, *_lora_arguments(rank, most, support.takes_projector_lora)]
    commands = VllmCommands(
        command=None if _pads_images(prompter) else shlex.join(alone),
        upstream_command=f"{_UPSTREAM_VARIABLES} {shlex.join(behind)}",
        experts=list(ranks),
        heads=[domain.name for domain in manifest.domains if domain.by_head],
        notes=_notes(release, list(ranks)) + _prompt_notes(prompter),
    )
    write_export(release, agent, folder)
    if settings.backbone.system:
        (folder / _TEMPLATE_FILE).write_text(_template_with_system(prompter), encoding="utf-8")
    return commands


def _backbone_arguments(prompter: Prompter) -> list[str]:
    backbone = prompter.settings
    arguments = ["vllm", "serve", backbone.model]
    if revision := hub_revision(backbone.revision):
        arguments += ["--revision", revision]
    if backbone.dtype in ("bfloat16", "float16"):
        arguments += ["--dtype", backbone.dtype]
    # Otherwise vLLM prefers Mistral's own files where a repository has them. It then runs
    # Mistral 3 as Pixtral, which ignores our image size and does not apply our LoRAs.
    arguments += ["--config-format", "hf", "--load-format", "hf", "--tokenizer-mode", "hf"]
    arguments += ["--enable-prompt-tokens-details"]  # Reports the cached tokens.
    # Otherwise a request takes its sampling defaults from the model's generation_config.json.
    arguments += ["--generation-config", "vllm", "--max-model-len", str(prompter.limit)]
    if prompter.sees:
        arguments += ["--limit-mm-per-prompt", json.dumps({"image": MAX_IMAGES, "video": 0})]
        if options := _processor_options(prompter):
            arguments += ["--mm-processor-kwargs", json.dumps(options)]
    return arguments


def _request_defaults(prompter: Prompter, folder: Path) -> list[str]:
    """Return the arguments that give a plain request what `cfr serve` would add to it."""
    arguments = ["--override-generation-config", json.dumps({"temperature": 0})]
    if options := prompter.family.template_options:
        arguments += ["--default-chat-template-kwargs", json.dumps(dict(options))]
    if prompter.settings.system:
        arguments += ["--chat-template", str(folder / _TEMPLATE_FILE)]
        arguments += ["--chat-template-content-format", "openai" if prompter.sees else "string"]
    return arguments


def _template_with_system(prompter: Prompter) -> str:
    """Return a chat template that adds `backbone.system` to a request with no system message."""
    (system, _), _, _ = prompter.server_messages(Sample((Turn.of("user", ["?"]),)))
    template = prompter.processor.chat_template
    if isinstance(template, dict):  # Named templates, of which transformers picks one.
        plain = template["default"]
        with_tools = template.get("tool_use") or plain
        template = "{% if tools %}\n" + with_tools.removesuffix("\n") + "{% else %}\n"
        template += plain.removesuffix("\n") + "{% endif %}"
    # Jinja reads JSON's strings as its own, so the prompt stays text.
    return (
        "{% if not messages | selectattr('role', 'eq', 'system') | list %}\n"
        f"{{% set messages = [{json.dumps(system, ensure_ascii=False)}] + messages %}}\n"
        f"{{% endif %}}\n{template}"
    )


def _pads_images(prompter: Prompter) -> bool:
    return prompter.sees and prompter.settings.pad_images


def _processor_options(prompter: Prompter) -> dict[str, Any]:
    """Where the tokens of a tile follow from its size, the processor must be told both."""
    tokens = getattr(prompter.processor, "image_seq_len", None)
    return prompter.image_options | ({"image_seq_len": tokens} if tokens else {})


def _lora_arguments(rank: int, at_once: int, on_projector: bool) -> list[str]:
    allowed = next(each for each in RANKS if each >= rank)
    arguments = ["--enable-lora", "--max-lora-rank", str(allowed), "--max-loras", str(at_once)]
    return arguments + ["--enable-tower-connector-lora"] * on_projector


def _module(name: str, path: Path) -> str:
    """vLLM reads an entry that has a comma as JSON."""
    return json.dumps({"name": name, "path": str(path)}) if "," in str(path) else f"{name}={path}"


def _notes(release: Release, experts: list[str]) -> list[str]:
    notes, manifest = [], release.manifest
    closed = [d.name for d in manifest.domains if d.name in experts and release.readout(d).choices]
    if closed:
        notes.append(
            f"The answers of {', '.join(closed)} are a closed set. vLLM keeps to one only if the "
            "request lists it in structured_outputs.choice."
        )
    if bits := manifest.settings.backbone.quantize:
        notes.append(
            f"The experts were learned with backbone.quantize={bits}, and vLLM 0.36 has no "
            "bitsandbytes of its own. Both commands load the backbone at full size, which needs "
            "more memory, and answers may differ from those that were scored."
        )
    if manifest.settings.router.blend:
        notes.append("router.blend is set, but vLLM answers with one expert at a time.")
    return notes


def _prompt_notes(prompter: Prompter) -> list[str]:
    """What a client of vLLM must do for the experts to get prompts as they did in training."""
    if not prompter.sees:
        return []
    if _pads_images(prompter):
        return [
            "The experts were trained on padded images (backbone.pad_images), and vLLM cannot pad "
            "them, so there is no command for vLLM alone. `serve --upstream` pads them."
        ]
    notes = ["The experts were trained with images before the text, so send them in that order."]
    sample, inputs = prompter.example()
    text, start = prompter.render(sample.turns, open_answer=True), prompter.tokenizer.bos_token
    added = start and inputs["input_ids"][0, 0] == prompter.tokenizer.bos_token_id
    if added and not text.startswith(start):
        notes.append("The chat template lacks the start token, so send add_special_tokens: true.")
    return notes
