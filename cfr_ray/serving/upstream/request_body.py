"""A routed request as the body that vLLM takes."""

import hashlib
import json
from typing import Any

from cfr_ray.data.image_uris import data_uri
from cfr_ray.data.sample import Sample
from cfr_ray.extraction.schema import for_input
from cfr_ray.inference.request import Request
from cfr_ray.inference.runner import Generation, Sampling
from cfr_ray.inference.sequence import NO_TOOLS
from cfr_ray.models.prompts.prompter import Prompter
from cfr_ray.models.prompts.tool_calls import arguments_schema

Json = dict[str, Any]


def body_of(request: Request, made: Generation, prompter: Prompter) -> Json:
    """All but `model`. What differs from our own engine goes into the generation's warnings."""
    sample, sampling = request.row, made.sampling
    assert isinstance(sample, Sample) and sampling.max_tokens
    body = _sampling(sampling, prompter)
    body["max_tokens"] = min(sampling.max_tokens, prompter.limit - made.row.length)
    if sample.cache_salt:
        body["cache_salt"] = sample.cache_salt
    rivals = sampling.logprobs
    if rivals is None and has_confidence(request, made) and not is_masked(made):
        rivals = 0
    if sample.raw:
        return body | {"prompt": prompter.prompt_ids(sample), "logprobs": rivals}
    if rivals is not None:
        body |= {"logprobs": True, "top_logprobs": rivals}
    if is_masked(made) and (closed := made.mix[0][0].choices):
        # Many templates have a reply begin with a space, and vLLM allows only what is listed.
        body["structured_outputs"] = {"choice": [*closed, *(f" {each}" for each in closed)]}
    if schema := made.own_schema:
        body["structured_outputs"] = {"json": for_input(json.loads(schema), sample.text)}
    return body | _prompt(sample, made, prompter)


def has_confidence(request: Request, made: Generation) -> bool:
    """Whether the answer, or a field of it, gets a confidence from its tokens' probabilities."""
    assert request.route
    readout = request.expert_set.readout_of(request.route.expert)
    is_calibrated = bool(readout.calibration or readout.schema)
    return is_calibrated and not made.sampling.is_constrained


def is_masked(made: Generation) -> bool:
    """Whether vLLM holds the answer to its expert's own closed set or schema."""
    if not made.mix or made.row.raw or made.sampling.is_constrained:
        return False
    return bool(made.mix[0][0].choices or made.own_schema)


def forces_arguments(sampling: Sampling, prompter: Prompter) -> bool:
    """Whether the answer is just one tool's arguments. That needs no tool parser in vLLM."""
    return sampling.must_call and len(sampling.tools) == 1 and not prompter.calls.native


def _sampling(sampling: Sampling, prompter: Prompter) -> Json:
    """Every field is sent, or vLLM would take it from the model's generation_config.json."""
    body: Json = {
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": sampling.temperature if sampling.top_p else 0,
        "top_p": sampling.top_p or 1,
        "top_k": min(sampling.top_k, 2**31),
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "stop": list(sampling.stop),
        "ignore_eos": sampling.ignore_eos,
        "stop_token_ids": [] if sampling.ignore_eos else prompter.stop_ids,
    }
    if sampling.seed is not None:
        body["seed"] = sampling.seed % 2**63
    if sampling.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias}
    if constraint := sampling.constraint:
        constraint.check()
        kind, values = constraint.kind, constraint.values
        value = json.loads(values[0]) if kind == "json" else values[0]
        body["structured_outputs"] = {kind: list(values) if kind == "choice" else value}
    return body


def _prompt(sample: Sample, made: Generation, prompter: Prompter) -> Json:
    messages, tools, changed = prompter.server_messages(sample)
    if changed:
        made.warnings.append("Control tokens in the text got a zero-width space, to stay text.")
    urls = (data_uri(each, prompter.shaped(each.load())) for each in sample.images)
    for content in (each["content"] for each in messages if isinstance(each["content"], list)):
        for part in (part for part in content if part["type"] == "image"):
            url = next(urls)
            part.update(type="image_url", image_url={"url": url})
            if sample.cache_salt:  # vLLM caches an image under its `uuid`, whatever the salt.
                part["uuid"] = hashlib.sha256((sample.cache_salt + url).encode()).hexdigest()
    body: Json = {"messages": messages, "add_special_tokens": prompter.needs_start_token}
    options = dict(prompter.family.template_options)
    if tools:
        # vLLM writes null for a tool's missing description or parameters. The template gets
        # this copy in place of that one, so the prompt is the same as in training.
        options["tools"] = tools
    if options:
        body["chat_template_kwargs"] = options
    sampling = made.sampling
    if sampling.tools and not prompter.calls.native:
        made.warnings.append(NO_TOOLS)
    if forces_arguments(sampling, prompter):
        return body | {"structured_outputs": {"json": arguments_schema(sampling.tools[0])}}
    if not (tools or sampling.must_call):
        return body
    choice: str | Json = "required" if sampling.must_call else "auto" if sampling.tools else "none"
    if sampling.must_call and len(sampling.tools) == 1 and not sampling.several_calls:
        name = json.loads(sampling.tools[0])["function"]["name"]
        choice = {"type": "function", "function": {"name": name}}
    tools = tools or [*map(json.loads, sample.tools)]
    return body | {
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": sampling.several_calls,
    }
