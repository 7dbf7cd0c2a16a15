"""The `gpu` preset's architecture with random weights, and random rows for it."""

import copy
import io
import itertools
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peft
import tokenizers
import torch
import transformers
from gpu_card import DEVICE, DTYPE
from PIL import Image

from cfr_ray.config.files import read_config
from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample, question_sample
from cfr_ray.methods.lora.runner import LoraRunner
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.prompts.prompter import Prompter

TEXT = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
}
VISION = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "out_hidden_size": 4096,
    "deepstack_visual_indexes": [8, 16, 24],
}
TINY_TEXT = TEXT | {"vocab_size": 500, "hidden_size": 32, "intermediate_size": 64}
TINY_TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}
TINY_VISION |= {"out_hidden_size": 32, "deepstack_visual_indexes": [0]}
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
CONTROLS = [
    "endoftext",
    "im_start",
    "im_end",
    "vision_start",
    "vision_end",
    "image_pad",
    "video_pad",
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    f"{{{{ p.text or '{IMAGE}' }}}}"
    "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


class RandomModel:
    def __init__(self, folder: Path, *, tiny: bool) -> None:
        self.folder, self.tiny, self._random = folder, tiny, np.random.default_rng(0)
        config = _save_config_and_processor(folder, tiny=tiny)
        values = read_config("gpu") | {"backbone.model": str(folder)}
        values |= {"generate.cache_tokens": 2**15, "train.dtype": str(DTYPE).removeprefix("torch.")}
        if tiny:
            values |= {"backbone.max_tokens": 128, "generate.max_experts": 4}
        self.settings = with_values(Settings(), values)
        self.prompter = Prompter(self.settings.backbone)
        torch.manual_seed(0)
        with DEVICE:
            self._model = transformers.AutoModelForImageTextToText.from_config(config, dtype=DTYPE)
        self.text_config = config.text_config
        self.layer_weights = sum(p.numel() for p in self._model.get_decoder().layers.parameters())

    def twin(self) -> Any:
        """Return new modules on the same weights, since each side wraps the layers that it gets."""
        shared = {id(p): torch.nn.Parameter(p.data, False) for p in self._model.parameters()}
        return copy.deepcopy(self._model, shared).eval()

    def runner(self) -> LoraRunner:
        return LoraRunner(self.settings, self.prompter, Backbone("random", self.twin()))

    def lora_config(self, **options: Any) -> peft.LoraConfig:
        """Return the preset's LoRA, on every linear layer of the language model."""
        expert = self.settings.expert
        return peft.LoraConfig(
            r=expert.rank,
            lora_alpha=expert.alpha,
            lora_dropout=expert.dropout,
            target_modules=r".*language_model.*_proj",
            **options,
        )

    def samples(self, count: int) -> list[Sample]:
        """Return rows with an image of 196 tokens, a question of 50 to 450, and an answer of 32."""
        side, shortest, longest = (64, 5, 20) if self.tiny else (448, 50, 450)
        samples = []
        for _ in range(count):
            pixels = self._random.integers(256, size=(side, side, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
            question = self._letters(self._random.integers(shortest, longest))
            asked = question_sample(question, [Picture("noise", file.getvalue())])
            samples.append(Sample(asked.turns, asked.images, (self._letters(32),)))
        return samples

    def plain_inputs(self, samples: Sequence[Sample], *, answers: bool = False) -> Any:
        """Return what the model's own processor makes of the rows, padded on the left."""
        texts = [
            f"<|im_start|>user\n{IMAGE}{each.question}<|im_end|>\n<|im_start|>assistant\n"
            + f"{each.answers[0]}<|im_end|>" * answers
            for each in samples
        ]
        images = [Image.open(io.BytesIO(each.images[0].data)) for each in samples]
        options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
        return self.prompter.processor(text=texts, images=images, **options).to(DEVICE, DTYPE)

    def _letters(self, count: int) -> str:
        """Return a text of so many tokens. The tokenizer has no merges, so each is a letter."""
        return "".join(self._random.choice([*string.ascii_lowercase], count))


def _save_config_and_processor(folder: Path, *, tiny: bool) -> Any:
    text, vision = (TINY_TEXT, TINY_VISION) if tiny else (TEXT, VISION)
    tokenizer = _tokenizer(text["vocab_size"])
    ids = {name: tokenizer.convert_tokens_to_ids(f"<|{name}|>") for name in CONTROLS}
    config = transformers.Qwen3VLConfig(
        text_config=text | {"eos_token_id": ids["im_end"], "pad_token_id": ids["endoftext"]},
        vision_config=vision,
        image_token_id=ids["image_pad"],
        video_token_id=ids["video_pad"],
        vision_start_token_id=ids["vision_start"],
        vision_end_token_id=ids["vision_end"],
    )
    config.save_pretrained(folder)
    size = {"shortest_edge": 64**2, "longest_edge": 4096**2}
    transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return config


def _tokenizer(size: int) -> Any:
    """Return a byte-level tokenizer of made-up words, so that masks have a real size."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    words = (
        space + "".join(letters)
        for length in (2, 3, 4)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
        for space in ("", "Ġ")
    )
    tokens = itertools.chain(sorted(byte_level.alphabet()), words)
    ids = dict(zip(tokens, range(size - len(CONTROLS)), strict=False))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in CONTROLS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=TEMPLATE,
    )
