"""A stand-in for vLLM 0.36's server, which answers through plain transformers and PEFT.

It is stricter than vLLM in four ways: it refuses fields that vLLM would ignore, fields that it
does not implement, adapter weights that vLLM would leave out for their names, and a command with
which vLLM would load Mistral's own files. Its output for a JSON schema or a forced tool is the
schema's simplest instance, and not the model's choice.
"""

import argparse
import asyncio
import base64
import io
import json
import re
import shlex
import socket
import threading
import time
import uuid
from collections import Counter
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from PIL import Image
from safetensors import safe_open

from tests.plain import load_model

NUMBER = (int, float)
BOTH_ROUTES = {
    **dict.fromkeys(["model", "user", "request_id", "cache_salt"], str),
    **dict.fromkeys(["max_tokens", "n", "seed", "top_k", "priority"], int),
    **dict.fromkeys(["temperature", "top_p", "min_p", "repetition_penalty"], NUMBER),
    **dict.fromkeys(["frequency_penalty", "presence_penalty"], NUMBER),
    **dict.fromkeys(["stream", "ignore_eos", "add_special_tokens", "skip_special_tokens"], bool),
    **dict.fromkeys(["stream_options", "logit_bias", "response_format"], dict),
    "structured_outputs": dict,
    "stop": (str, list),
    "stop_token_ids": list,
}
CHAT_FIELDS = BOTH_ROUTES | {
    **dict.fromkeys(["messages", "tools"], list),
    **dict.fromkeys(["max_completion_tokens", "top_logprobs", "prompt_logprobs"], int),
    "continue_final_message": bool,
    **dict.fromkeys(["logprobs", "parallel_tool_calls", "add_generation_prompt"], bool),
    **dict.fromkeys(["mm_processor_kwargs", "chat_template_kwargs"], dict),
    "tool_choice": (str, dict),
    "reasoning_effort": str,
}
COMPLETION_FIELDS = BOTH_ROUTES | {"prompt": (str, list), "logprobs": int}
DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
RANGES = {
    "temperature": (0, 2),
    "top_p": (1e-12, 1),
    "top_k": (-1, float("inf")),
    "min_p": (0, 1),
    "repetition_penalty": (1e-12, float("inf")),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "n": (1, 16384),
    "max_tokens": (1, float("inf")),
    "max_completion_tokens": (1, float("inf")),
    "top_logprobs": (0, 20),
    "logprobs": (0, 20),
    "prompt_logprobs": (0, 0),
}
REFUSED_OPTIONS = {
    "modules_to_save": "vLLM only supports modules_to_save being either None or "
    '["classifier", "score"] for classification models.',
    "use_dora": "vLLM does not yet support DoRA.",
    "lora_bias": "vLLM does not support LoRA bias (lora_bias).",
    "alora_invocation_tokens": "vLLM does not support Activated LoRA (aLoRA).",
    "layer_replication": "vLLM does not support layer_replication.",
}
ERROR_TYPES = {
    400: "BadRequestError",
    404: "NotFoundError",
    500: "InternalServerError",
    503: "Service Unavailable",
}
FULL_QUEUE = "The engine is currently busy and cannot accept new requests."
FULL_BACKLOG = "The engine has reached its prefill token backlog limit."
FAULTED = "The engine has faulted and cannot accept new requests."


class Recorded(NamedTuple):
    path: str
    headers: dict
    body: dict | None


class Step(NamedTuple):
    text: str
    token: str
    logprob: float
    top: list
    finish: str | None
    stop_reason: str | None


class Refusal(Exception):
    def __init__(self, message, code=400, param=None, kind=None):
        self.code, kind = code, kind or ERROR_TYPES[code]
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def require(condition, message, *details, **named):
    if not condition:
        raise Refusal(message, *details, **named)


class VllmStandIn:
    """The options are `vllm serve`'s. A test may change them, as attributes, at any time."""

    def __init__(
        self,
        model,
        *,
        key=None,
        served_model_name=None,
        runtime_loading=True,
        max_lora_rank=16,
        max_model_len=512,
        enable_tower_connector_lora=True,
        mm_processor_kwargs=None,
        lora_modules=None,
        generation_config="auto",
        tool_call_parser=None,
        enable_auto_tool_choice=False,
        override_generation_config=None,
        default_chat_template_kwargs=None,
        chat_template=None,
        enable_prompt_tokens_details=False,
        max_stop_strings=4,
    ):
        self.model, self.name, self.key = str(model), served_model_name or str(model), key
        self.runtime_loading, self.max_lora_rank = runtime_loading, max_lora_rank
        self.max_model_len, self.lora_modules = max_model_len, lora_modules or {}
        self.enable_tower_connector_lora = enable_tower_connector_lora
        self.mm_processor_kwargs = mm_processor_kwargs or {}
        self.generation_config = generation_config
        self.tool_call_parser = tool_call_parser
        self.enable_auto_tool_choice = enable_auto_tool_choice
        self.override_generation_config = override_generation_config or {}
        self.default_chat_template_kwargs = default_chat_template_kwargs or {}
        self.chat_template = chat_template and Path(chat_template).read_text()
        self.enable_prompt_tokens_details = enable_prompt_tokens_details
        self.max_stop_strings = max_stop_strings
        self.unavailable = None
        """The message of a 503 that every completion gets, such as `FULL_QUEUE`."""
        self._prompts = set()
        self.adapters = {}
        """The path of each loaded adapter, by name."""
        self.requests = []
        self.healthy = True
        """False is a dead engine: /health gives 503."""
        self.fail_after = None
        """A number of tokens, after which a stream ends with an error."""
        self.open_streams = 0
        self._hold_after, self._held = None, threading.Event()
        self._models, self._port, self._server = {}, 0, None

    @classmethod
    def from_command(cls, command):
        """The server that this shell command would start."""
        words = shlex.split(command)
        start = words.index("vllm")
        assert words[start + 1] == "serve"
        variables = dict(each.split("=") for each in words[:start])
        loading = variables.pop("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "0") == "1"
        max_stop_strings = int(variables.pop("VLLM_MAX_STOP_STRINGS", 4))
        assert not variables
        parser = argparse.ArgumentParser(allow_abbrev=False)
        for name in ("model", "--revision", "--dtype", "--generation-config", "--chat-template"):
            parser.add_argument(name)
        for name in ("--config-format", "--load-format", "--tokenizer-mode"):
            parser.add_argument(name, choices=["auto", "hf"], default="auto")
        parser.add_argument("--chat-template-content-format", choices=["string", "openai"])
        for name in ("--override-generation-config", "--default-chat-template-kwargs"):
            parser.add_argument(name, type=json.loads)
        parser.add_argument("--enable-prompt-tokens-details", action="store_true")
        for name in ("--max-model-len", "--max-loras", "--max-cpu-loras"):
            parser.add_argument(name, type=int)
        for name in ("--limit-mm-per-prompt", "--mm-processor-kwargs"):
            parser.add_argument(name, type=json.loads)
        for name in ("--enable-lora", "--enable-tower-connector-lora"):
            parser.add_argument(name, action="store_true")
        ranks = [1, 8, 16, 32, 64, 128, 256, 320, 512]
        parser.add_argument("--max-lora-rank", type=int, choices=ranks, default=16)
        parser.add_argument("--lora-modules", nargs="+", default=[])
        given = parser.parse_args(words[start + 2 :])
        if any(Path(given.model).glob("consolidated*.safetensors")):
            formats = {given.config_format, given.load_format, given.tokenizer_mode}
            assert formats == {"hf"}, "vLLM would load Mistral's own files."
        assert given.enable_lora or not (loading or given.lora_modules)
        assert not given.max_cpu_loras or given.max_cpu_loras >= given.max_loras
        pairs = (
            [json.loads(each)[k] for k in ("name", "path")] if "," in each else each.split("=", 1)
            for each in given.lora_modules
        )
        return cls(
            given.model,
            runtime_loading=loading,
            max_lora_rank=given.max_lora_rank,
            max_model_len=given.max_model_len,
            enable_tower_connector_lora=given.enable_tower_connector_lora,
            mm_processor_kwargs=given.mm_processor_kwargs,
            lora_modules=dict(pairs),
            generation_config=given.generation_config or "auto",
            override_generation_config=given.override_generation_config,
            default_chat_template_kwargs=given.default_chat_template_kwargs,
            chat_template=given.chat_template,
            enable_prompt_tokens_details=given.enable_prompt_tokens_details,
            max_stop_strings=max_stop_strings,
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def url(self):
        return f"http://127.0.0.1:{self._port}"

    def start(self):
        """On the port that it had before."""
        for name, path in self.lora_modules.items():
            self._load({"lora_name": name, "lora_path": path})
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        app = FastAPI(openapi_url=None)
        app.add_api_route("/{path:path}", self._handle, methods=["GET", "POST"])
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none", http="h11")
        self._server, self._loop = uvicorn.Server(config), asyncio.new_event_loop()
        work = [self._server.serve([listener])]
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=work, daemon=True
        )
        self._thread.start()
        while not self._server.started and self._thread.is_alive():
            time.sleep(0.005)

    def stop(self):
        """As if it were killed: open connections break, and the adapters are lost."""
        if (server := self._server) is None:
            return

        def end():
            server.should_exit = True
            for listener in server.servers:
                listener.close()
            for connection in list(server.server_state.connections):
                connection.transport.abort()

        self._loop.call_soon_threadsafe(end)
        self._thread.join()
        self._loop.close()
        self._server = None
        self.adapters.clear()

    def restart(self):
        self.stop()
        self.start()

    @contextmanager
    def holding(self, after=1):
        """Within the block, streams wait after so many tokens. The event is set once one does."""
        self._held.clear()
        self._hold_after = after
        try:
            yield self._held
        finally:
            self._hold_after = None

    async def _handle(self, request: Request):
        path, content = request.url.path, await request.body()
        try:
            body = json.loads(content) if content else None
        except ValueError:
            body = None
        self.requests.append(Recorded(path, dict(request.headers), body))
        given = request.headers.get("authorization")
        if self.key and path.startswith("/v1") and given != f"Bearer {self.key}":
            return JSONResponse({"error": "Unauthorized"}, 401)
        routes = {
            "GET /health": lambda _: Response(status_code=200 if self.healthy else 503),
            "GET /v1/models": self._list,
            "POST /v1/chat/completions": self._chat,
            "POST /v1/completions": self._completion,
        }
        if self.runtime_loading:
            routes["POST /v1/load_lora_adapter"] = self._load
            routes["POST /v1/unload_lora_adapter"] = self._unload
        if not (route := routes.get(f"{request.method} {path}")):
            return JSONResponse({"detail": "Not Found"}, 404)
        try:
            if request.method == "POST":
                media = request.headers.get("content-type", "").partition(";")[0]
                message = "Unsupported Media Type: Only 'application/json' is allowed"
                require(media == "application/json" and isinstance(body, dict), message)
            return route(body)
        except Refusal as refusal:
            return JSONResponse(refusal.body, refusal.code)

    def _list(self, _):
        card = {"object": "model", "created": int(time.time()), "owned_by": "vllm"}
        base = {"id": self.name, "root": self.model, "parent": None}
        cards = [card | base | {"max_model_len": self.max_model_len}] + [
            card | {"id": name, "root": path, "parent": self.name, "max_model_len": None}
            for name, path in self.adapters.items()
        ]
        return JSONResponse({"object": "list", "data": cards})

    def _load(self, body):
        check_fields(body, {"lora_name": str, "lora_path": str, "load_inplace": bool})
        name, path = body.get("lora_name"), body.get("lora_path")
        about, wrong = f"The lora adapter '{name}'", {"kind": "InvalidUserInput"}
        require(name and path, "Both 'lora_name' and 'lora_path' must be provided.", **wrong)
        require(name != self.name, f"{about} conflicts with a served base model.", **wrong)
        require(
            name not in self.adapters or body.get("load_inplace"),
            f"{about} has already been loaded. If you want to load the adapter in place, set "
            "'load_inplace' to True.",
            **wrong,
        )
        file = Path(path, "adapter_config.json")
        require(file.is_file(), f"Loading lora {name} failed: No adapter found for {path}", 404)
        config = json.loads(file.read_text())
        for option, message in REFUSED_OPTIONS.items():
            require(not config.get(option), message, 500)
        rank, most = config["r"], self.max_lora_rank
        require(rank <= most, f"LoRA rank {rank} is greater than max_lora_rank {most}.", 500)
        require(config.get("bias", "none") == "none", "Adapter bias is not supported.", 500)
        modules = dict(self._base.named_modules())
        with safe_open(Path(path, "adapter_model.safetensors"), "pt") as weights:
            keys = weights.keys()
        for key in keys:
            found = re.fullmatch(r"base_model\.model\.(.*)\.lora_[AB]\.weight", key)
            require(found and found[1] in modules, f"{key} is unsupported LoRA weight", 500)
        model = peft.PeftModel.from_pretrained(load_model(self.model), path).eval()
        # Without the option, or for InternVL, vLLM loads these weights and does not apply them.
        if not self.enable_tower_connector_lora or self._base.config.model_type == "internvl":
            for key, weight in model.named_parameters():
                if re.search(r"(projector|connector|vision).*lora_B", key):
                    weight.data.zero_()
        self._models[name], self.adapters[name] = model, path
        return Response(f"Success: LoRA adapter '{name}' added successfully.")

    def _unload(self, body):
        check_fields(body, {"lora_name": str, "lora_int_id": int})
        message = "'lora_name' needs to be provided to unload a LoRA adapter."
        require(name := body.get("lora_name"), message, kind="InvalidUserInput")
        require(name in self.adapters, f"The lora adapter '{name}' cannot be found.", 404)
        del self.adapters[name]
        return Response(f"Success: LoRA adapter '{name}' removed successfully.")

    def _chat(self, body):
        check_request(body, CHAT_FIELDS)
        require(body.get("messages"), "messages: Field required", param="messages")
        require(
            body.get("logprobs") or not body.get("top_logprobs"),
            "when using `top_logprobs`, `logprobs` must be set to true.",
            param="top_logprobs",
        )
        model, tool = self._model_for(body), self._forced_tool(body)
        choices = [instance_text(tool.get("parameters") or {})] if tool else choices_of(body)
        limit = body.get("max_completion_tokens") or body.get("max_tokens")
        inputs = self._chat_inputs(body)
        answers = self._answers(model, inputs, body, limit, choices, body.get("top_logprobs") or 0)
        scores = {}
        if body.get("prompt_logprobs") is not None:
            scores["prompt_logprobs"] = prompt_logprobs(model, inputs)
        return self._reply(body, inputs, answers, ChatShape(body, tool), **scores)

    def _completion(self, body):
        check_request(body, COMPLETION_FIELDS)
        model, prompt = self._model_for(body), body.get("prompt")
        if isinstance(prompt, str) and prompt:
            special = body.get("add_special_tokens", True)
            prompt = self._tokenizer.encode(prompt, add_special_tokens=special)
        fits = prompt and all(isinstance(token, int) for token in prompt)
        require(fits, "The stand-in takes one prompt, as text or token ids.", param="prompt")
        inputs, limit = {"input_ids": torch.tensor([prompt])}, body.get("max_tokens", 16)
        top = body.get("logprobs") or 0
        answers = self._answers(model, inputs, body, limit, choices_of(body), top)
        return self._reply(body, inputs, answers, CompletionShape(body))

    def _model_for(self, body):
        if (name := body.get("model") or self.name) == self.name:
            return self._base
        message = f"The model `{name}` does not exist. Valid aliases: {self.name}."
        require(name in self.adapters, message, 404, "model")
        return self._models[name]

    def _forced_tool(self, body):
        tools = [tool.get("function") or {} for tool in body.get("tools") or ()]
        require(all(tool.get("name") for tool in tools), "tools: function.name is required")
        choice, about = body.get("tool_choice") or "auto", {"param": "tool_choice"}
        if choice == "none" or (choice == "auto" and not tools):
            return None
        require(tools, "When using `tool_choice`, `tools` must be set.", **about)
        if choice == "auto":
            require(
                self.enable_auto_tool_choice and self.tool_call_parser,
                '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to '
                "be set",
            )
            return None
        described = '"required"'
        if choice != "required":
            named = isinstance(choice, dict) and isinstance(choice.get("function"), dict)
            require(named, f"Invalid value for `tool_choice`: {choice}!", **about)
            name = choice["function"].get("name")
            require(
                tools := [tool for tool in tools if tool["name"] == name],
                f"The tool `{name}` specified in `tool_choice` does not match any of the "
                "specified `tools`",
                **about,
            )
            require(
                not {"json", "regex", "choice"} & (body.get("structured_outputs") or {}).keys(),
                "You can only either use constraints for structured outputs or tools, not both.",
            )
            described = f'function "{name}"'
        message = f"tool_choice={described} requires --tool-call-parser to be set"
        require(self.tool_call_parser, message)
        return tools[0]

    def _chat_inputs(self, body):
        sees, messages, images = hasattr(self._processor, "tokenizer"), [], []
        for message in body["messages"]:
            require(isinstance(message, dict) and "role" in message, "A message needs a role.")
            content, parts = message.get("content") or "", []
            for part in (
                [{"type": "text", "text": content}] if isinstance(content, str) else content
            ):
                if part.get("type") == "text":
                    parts.append({"type": "text", "text": part["text"]})
                    continue
                require(part.get("type") == "image_url", f"Unknown part type: {part.get('type')}")
                require(sees, f"{self.model} is not a multimodal model")
                images.append(image_of(part["image_url"]["url"]))
                parts.append({"type": "image"})
            content = parts if sees else "\n".join(part["text"] for part in parts)
            messages.append(message | {"content": content})
        opens, continues = body.get("add_generation_prompt", True), "continue_final_message"
        require(
            not (opens and body.get(continues)),
            "Cannot set both `continue_final_message` and `add_generation_prompt` to True.",
        )
        tools = {"tools": [*map(dumped_tool, body.get("tools") or ())] or None}
        text = self._processor.apply_chat_template(
            messages,
            chat_template=self.chat_template,
            tokenize=False,
            add_generation_prompt=opens,
            continue_final_message=body.get(continues, False),
            **self.default_chat_template_kwargs | tools | (body.get("chat_template_kwargs") or {}),
        )
        options = self.mm_processor_kwargs | (body.get("mm_processor_kwargs") or {})
        return self._processor(
            text=text,
            add_special_tokens=body.get("add_special_tokens", False),
            return_tensors="pt",
            **({"images": images, **options} if images else {}),
        )

    def _answers(self, model, inputs, body, limit, choices, top):
        length, most = inputs["input_ids"].shape[1], self.max_model_len
        require(
            not isinstance(stop := body.get("stop"), list) or len(stop) <= self.max_stop_strings,
            f"stop: List should have at most {self.max_stop_strings} items",
            param="stop",
        )
        require(not self.unavailable, self.unavailable, 503)
        require(
            (limit or 0) <= most,
            f"max_tokens={limit} cannot be greater than max_model_len={most}. Please request "
            "fewer output tokens.",
            param="max_tokens",
        )
        require(
            length < most,
            f"This model's maximum context length is {most} tokens. However, your prompt contains "
            f"{length} input tokens. Please reduce the length of the input prompt.",
            param="input_tokens",
        )
        file = Path(self.model, "generation_config.json")
        own = json.loads(file.read_text()) if self.generation_config == "auto" else {}
        own |= self.override_generation_config
        asked = DEFAULTS | {key: own[key] for key in DEFAULTS if own.get(key) is not None}
        asked |= {key: value for key, value in body.items() if value is not None}
        count = asked.get("n", 1)
        require(count == 1 or asked["temperature"], "n must be 1 when using greedy sampling.")
        limit = min(limit or own.get("max_new_tokens") or most, most - length)
        return [self._steps(model, inputs, asked, limit, choices, top, i) for i in range(count)]

    def _steps(self, model, inputs, asked, limit, choices, top, index):
        generator = torch.Generator()
        generator.manual_seed(asked["seed"] + index) if "seed" in asked else generator.seed()
        stops = [asked["stop"]] if isinstance(asked.get("stop"), str) else asked.get("stop", [])
        ends = {*asked.get("stop_token_ids", ())} | (
            set() if asked.get("ignore_eos") else self._ends
        )
        prompt, new, sent = inputs["input_ids"][0].tolist(), [], 0
        images = {key: value for key, value in inputs.items() if "pixel" in key}
        while True:
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([prompt + new]), **images).logits[0, -1]
            if choices:  # As in vLLM, the mask comes before the log-probabilities.
                logits = logits + self._mask(choices, new, len(logits))
            logprobs = logits.log_softmax(0).clamp(min=-9999)
            new.append(token := sample(logits, prompt, new, asked, generator))
            text = self._tokenizer.decode(
                new[:-1] if token in ends else new,
                skip_special_tokens=asked.get("skip_special_tokens", True),
            )
            finish = "stop" if token in ends else "length" if len(new) == limit else None
            if stop := min((each for each in stops if each in text), key=text.find, default=None):
                text, finish = text[: text.find(stop)], "stop"
            elif not finish:  # Text that may yet become a stop or a character is held back.
                text = text.rstrip("\ufffd")
                text = text[: max(sent, len(text) - max(map(len, stops), default=1) + 1)]
            best = [(self._pieces[i], logprobs[i].item()) for i in logprobs.topk(top).indices]
            yield Step(text[sent:], self._pieces[token], logprobs[token].item(), best, finish, stop)
            sent = len(text)
            if finish:
                return

    def _mask(self, choices, new, size):
        """Any spelling of a choice is allowed, and nothing else: not even a space before it."""
        text, mask = "".join(self._pieces[token] for token in new), torch.full([size], -torch.inf)
        rests = [choice[len(text) :] for choice in choices if choice.startswith(text)]
        starts = {rest[:end] for rest in rests for end in range(1, len(rest) + 1)}
        allowed = [token for token, piece in enumerate(self._pieces) if piece in starts]
        mask[allowed + list(self._ends if "" in rests or not allowed else ())] = 0
        return mask

    def _reply(self, body, inputs, answers, shape, **extra):
        head = {
            "id": f"{shape.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.get("model") or self.name,
        }
        usage = self._usage(head["model"], inputs["input_ids"][0].tolist())
        if body.get("stream"):
            head["object"] = shape.chunk_object
            frames = self._stream(body, head, usage, answers, shape)
            return StreamingResponse(frames, media_type="text/event-stream")
        answers = [list(steps) for steps in answers]
        choices = [shape.whole(index, steps) for index, steps in enumerate(answers)]
        used = usage(sum(map(len, answers)))
        head |= extra
        return JSONResponse(head | {"object": shape.object, "choices": choices, "usage": used})

    def _usage(self, model, prompt):
        """Return a function from the answer's length to the usage. A repeated prompt is cached."""
        key, length = (model, *prompt), len(prompt)
        cached = {"cached_tokens": (length - 1) * (key in self._prompts)}
        self._prompts.add(key)
        return lambda answer: {
            "prompt_tokens": length,
            "total_tokens": length + answer,
            "completion_tokens": answer,
            "prompt_tokens_details": cached if self.enable_prompt_tokens_details else None,
        }

    async def _stream(self, body, head, usage, answers, shape):
        self.open_streams += 1
        try:
            for index in range(len(answers)):
                for choice in shape.opening(index):
                    yield frame(head | {"choices": [choice]})
            running, rounds, tokens = dict(enumerate(answers)), 0, 0
            while running:
                while self._hold_after is not None and rounds >= self._hold_after:
                    self._held.set()
                    await asyncio.sleep(0.005)
                if rounds == self.fail_after:
                    yield frame(Refusal("Internal server error", 500).body)
                    break
                for index, steps in list(running.items()):
                    step, tokens = next(steps), tokens + 1
                    yield frame(head | {"choices": [shape.delta(index, step)]})
                    if step.finish:
                        del running[index]
                rounds += 1
                await asyncio.sleep(0)
            if not running and (body.get("stream_options") or {}).get("include_usage"):
                yield frame(head | {"choices": [], "usage": usage(tokens)})
            yield "data: [DONE]\n\n"
        finally:
            self.open_streams -= 1

    @cached_property
    def _base(self):
        return load_model(self.model)

    @cached_property
    def _processor(self):
        return transformers.AutoProcessor.from_pretrained(self.model)

    @cached_property
    def _tokenizer(self):
        return getattr(self._processor, "tokenizer", self._processor)

    @cached_property
    def _pieces(self):
        size = self._base.config.get_text_config().vocab_size
        return [self._tokenizer.decode([token]) for token in range(size)]

    @cached_property
    def _ends(self):
        ends = self._base.generation_config.eos_token_id
        return {self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {
            None
        }


class ChatShape:
    prefix, object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body, tool):
        self.body, self.tool, self.begun = body, tool, set()

    def opening(self, index):
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}]

    def delta(self, index, step):
        delta = {"content": step.text}
        if self.tool:
            later = {"function": {"arguments": step.text}}
            call = later if index in self.begun else self._call(step.text)
            delta = {"tool_calls": [{"index": 0, **call}]}
            self.begun.add(index)
        return {"index": index, "delta": delta, **self._rest([step])}

    def whole(self, index, steps):
        text = "".join(step.text for step in steps)
        message = {"role": "assistant", "content": text, "refusal": None, "reasoning": None}
        if self.tool:
            message |= {"content": "", "tool_calls": [self._call(text)]}
        return {"index": index, "message": message, **self._rest(steps)}

    def _call(self, arguments):
        function = {"name": self.tool["name"], "arguments": arguments}
        return {"id": f"chatcmpl-tool-{uuid.uuid4().hex}", "type": "function", "function": function}

    def _rest(self, steps):
        def entry(token, logprob):
            return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

        content = [
            entry(step.token, step.logprob)
            | {"top_logprobs": [entry(*each) for each in chosen_first(step)[: len(step.top)]]}
            for step in steps
        ]
        finish = steps[-1].finish
        if finish == "stop" and self.body.get("tool_choice") == "required":
            finish = "tool_calls"
        rest = {
            "logprobs": {"content": content} if self.body.get("logprobs") else None,
            "finish_reason": finish,
            "token_ids": None,
        }
        return rest | ({"stop_reason": steps[-1].stop_reason} if finish else {})


class CompletionShape:
    prefix, object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body):
        self.body, self.offsets = body, Counter()

    def opening(self, index):
        return []

    def delta(self, index, step):
        return self.whole(index, [step])

    def whole(self, index, steps):
        offsets = []
        for step in steps:
            offsets.append(self.offsets[index])
            self.offsets[index] += len(step.token)
        logprobs = {
            "text_offset": offsets,
            "token_logprobs": [step.logprob for step in steps],
            "tokens": [step.token for step in steps],
            "top_logprobs": [dict(chosen_first(step)) for step in steps],
        }
        return {
            "index": index,
            "text": "".join(step.text for step in steps),
            "logprobs": None if self.body.get("logprobs") is None else logprobs,
            "finish_reason": steps[-1].finish,
            "stop_reason": steps[-1].stop_reason,
        }


def chosen_first(step):
    chosen = step.token, step.logprob
    return [chosen, *(each for each in step.top if each != chosen)]


def frame(value):
    return f"data: {json.dumps(value)}\n\n"


def dumped_tool(tool):
    """As vLLM gives it to a chat template: with null for what the request left out."""
    function = {key: tool["function"].get(key) for key in ("name", "description", "parameters")}
    if (strict := tool["function"].get("strict")) is not None:
        function["strict"] = strict
    return {"type": "function", "function": function}


def prompt_logprobs(model, inputs):
    ids = inputs["input_ids"]
    images = {key: value for key, value in inputs.items() if "pixel" in key}
    with torch.no_grad():
        logprobs = model(input_ids=ids, **images).logits[0].log_softmax(-1)
    later = enumerate(ids[0, 1:].tolist())
    return [None, *({token: {"logprob": logprobs[at, token].item()}} for at, token in later)]


def check_fields(body, fields):
    for key, value in body.items():
        require(key in fields, f"{key} is unknown to vLLM, or to this stand-in.", param=key)
        fits = isinstance(value, fields[key]) and isinstance(value, bool) == (fields[key] is bool)
        require(value is None or fits, f"{key} has the wrong type.", param=key)


def check_request(body, fields):
    check_fields(body, fields)
    for key, (least, most) in RANGES.items():
        value = body.get(key)
        require(value is None or least <= value <= most, f"{key} is out of range.", param=key)
    options = body.get("stream_options") or {}
    check_fields(options, {"include_usage": bool})
    message = "Stream options can only be defined when `stream=True`."
    require(body.get("stream") or not options, message, param="stream_options")
    stop = body.get("stop")
    require(stop != "" and all(stop or ()), "stop cannot contain an empty string.")


def choices_of(body):
    """The only texts that the request allows, or None."""
    asked, form = dict(body.get("structured_outputs") or {}), body.get("response_format") or {}
    check_fields(asked, {"choice": list, "json": (str, dict), "json_object": bool})
    check_fields(form, {"type": str, "json_schema": dict})
    kind, about = form.get("type") if form else "text", {"param": "response_format"}
    require(kind in ("text", "json_object", "json_schema"), "Unknown response_format.", **about)
    if kind == "json_schema":
        require(
            (given := form.get("json_schema")) is not None,
            "When response_format type is 'json_schema', the 'json_schema' field must be provided.",
            **about,
        )
        check_fields(given, {"name": str, "description": str, "schema": dict, "strict": bool})
        require("name" in given, "json_schema.name: Field required", **about)
        asked["json"] = given.get("schema") or {}
    elif kind == "json_object":
        asked["json_object"] = True
    asked = {key: value for key, value in asked.items() if value is not None}
    require(len(asked) < 2, "You can only use one kind of constraints for structured outputs.")
    if "choice" in asked:
        fits = asked["choice"] and all(isinstance(each, str) for each in asked["choice"])
        require(fits, "Choice must be a list of strings that is not empty.")
        return asked["choice"]
    schema = asked.get("json", {})
    return (
        [instance_text(json.loads(schema) if isinstance(schema, str) else schema)]
        if asked
        else None
    )


def instance_text(root):
    def simplest(schema):
        if "$ref" in schema:
            section, name = schema["$ref"].split("/")[1:]
            return simplest(root[section][name])
        if "const" in schema or "enum" in schema:
            return schema.get("const", schema.get("enum", [None])[0])
        if either := schema.get("anyOf") or schema.get("oneOf"):
            return simplest(either[0])
        kind = schema.get("type", "object")
        kind = kind[0] if isinstance(kind, list) else kind
        if kind == "object":
            fields = schema.get("properties", {})
            return {key: simplest(fields.get(key, {})) for key in schema.get("required", ())}
        if kind == "array":
            return [simplest(schema.get("items", {})) for _ in range(schema.get("minItems", 0))]
        values = {"string": "a" * schema.get("minLength", 1), "boolean": True, "null": None}
        values |= dict.fromkeys(["integer", "number"], schema.get("minimum", 0))
        require(kind in values, f"Invalid JSON schema: unknown type {kind}.")
        return values[kind]

    return json.dumps(simplest(root))


def image_of(url):
    found = re.fullmatch(r"data:image/[\w.+-]+;base64,(.*)", url, re.DOTALL)
    require(found, "The stand-in takes an image only as a base64 data URI.")
    try:
        return Image.open(io.BytesIO(base64.b64decode(found[1]))).convert("RGB")
    except (OSError, ValueError) as error:
        raise Refusal(f"Failed to load image: {error}") from None


def sample(logits, prompt, new, asked, generator):
    logits = logits.clone()
    for token, bias in asked.get("logit_bias", {}).items():
        logits[int(token)] += bias
    seen, penalty = list({*prompt, *new}), asked["repetition_penalty"]
    logits[seen] *= torch.where(logits[seen] > 0, 1 / penalty, penalty)
    for token, count in Counter(new).items():
        logits[token] -= asked["presence_penalty"] + count * asked["frequency_penalty"]
    if not asked["temperature"]:
        return logits.argmax().item()
    chances, order = (logits / asked["temperature"]).softmax(0).sort(descending=True)
    chances[chances < asked["min_p"] * chances[0]] = 0
    if asked["top_k"] > 0:
        chances[asked["top_k"] :] = 0
    chances[chances.cumsum(0) - chances >= asked["top_p"] * chances.sum()] = 0
    return order[torch.multinomial(chances, 1, generator=generator)].item()
