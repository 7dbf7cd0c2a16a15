"""Small frozen models that give a row its views, so that routing needs no backbone."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import layer_norm, normalize

from cfr_ray.config.settings import RouterSettings
from cfr_ray.data.images import Picture
from cfr_ray.data.sample import Sample
from cfr_ray.errors import SettingsError
from cfr_ray.models.hub import ModelSource
from cfr_ray.models.packed_layers import pack_linear_layers
from cfr_ray.models.read_ahead import read_ahead
from cfr_ray.models.vit import any_size_options, pixels_of
from cfr_ray.routing.conversation import read_conversation
from cfr_ray.routing.questions import GENERAL_REQUESTS, SAME_REQUEST

Views = dict[str, np.ndarray]
# Stored moments depend on these.
_WINDOW = 256
_DEPTHS = (1, 0.25, 0.5, 0.75)
_TOKENS_A_PASS, _IMAGES_A_PASS = 2048, 8
_WIDER_ON_A_GPU = 4
_MOST_PADDING = 48
"""The padding tokens that cost about as much as one more pass."""
_INPUT_FILES = {
    "text": ["tokenizer.json", "tokenizer_config.json"],
    "image": ["preprocessor_config.json"],
}


class Embedders:
    """Each is loaded on first use. They run in float32, so that features agree between machines."""

    def __init__(self, settings: RouterSettings, device: torch.device) -> None:
        self.settings, self._device = settings, device
        self._widening = 1 if device.type == "cpu" else _WIDER_ON_A_GPU

    def load(self) -> None:
        """Now, and not on first use."""
        _ = self.settings.text_embedder and self._text, self.settings.image_embedder and self._image

    def suffice(self, sample: Sample) -> bool:
        """Whether they give this row every view but `prompt`."""
        return not self.settings.needs_backbone(images=bool(sample.images))

    @torch.inference_mode()
    def views(self, samples: Sequence[Sample]) -> list[Views]:
        """Each distinct text and image is embedded once."""
        rows: list[Views] = [{} for _ in samples]
        if not self.settings.embedded_views:
            return rows
        talks = [*map(read_conversation, samples)]
        if self.settings.text_embedder:
            texts = self._embed_texts({text for talk in talks for text in talk.texts.values()})
            for row, talk in zip(rows, talks, strict=True):
                row |= {view: texts[text] for view, text in talk.texts.items()}
                row |= talk.last_turn.as_columns()
                if "topic" in row and (self._general_requests @ row["text"]).max() >= SAME_REQUEST:
                    del row["topic"]
        if self.settings.image_embedder:
            digests = [[picture.digest for picture in talk.images] for talk in talks]
            pictures = (picture for talk in talks for picture in talk.images)
            images = self._embed_images(dict(zip(chain(*digests), pictures, strict=True)))
            for row, own in zip(rows, digests, strict=True):
                if own:
                    parts = normalize(torch.stack([images[each] for each in own]).mean(0), dim=1)
                    row |= {"image": parts[0].numpy(), "detail": parts.flatten().numpy()}
        return rows

    @torch.inference_mode()
    def texts(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, width]: the `text` view of each."""
        embedded = self._embed_texts(set(texts))
        return np.stack([embedded[text] for text in texts])

    @cached_property
    def _general_requests(self) -> np.ndarray:
        return self.texts(GENERAL_REQUESTS)

    def _embed_texts(self, distinct: set[str]) -> dict[str, np.ndarray]:
        """The mean direction of a text's tokens. A long one is read in windows, and not cut off."""
        tokenizer, model = self._text
        texts = sorted(distinct)
        window = min(_WINDOW, tokenizer.model_max_length, model.config.max_position_embeddings - 2)
        cut = tokenizer(texts, truncation=True, max_length=window, return_overflowing_tokens=True)
        ids, owners = cut["input_ids"], torch.tensor(cut["overflow_to_sample_mapping"])
        order = sorted(range(len(ids)), key=lambda at: -len(ids[at]))
        sums, passes = torch.zeros(len(texts), model.config.hidden_size), []
        while order:
            longest = max(1, len(ids[order[0]]))
            lengths = [len(ids[at]) for at in order[: self._widening * _TOKENS_A_PASS // longest]]
            # On a GPU, a pass costs more than any padding.
            size = _batch_size(lengths) if self._device.type == "cpu" else len(lengths)
            batch, order = order[:size], order[size:]
            inputs = tokenizer.pad({"input_ids": [ids[at] for at in batch]}, return_tensors="pt")
            states = model(**inputs.to(self._device)).last_hidden_state
            passes.append((batch, (states * inputs["attention_mask"][..., None]).sum(1)))
        for batch, own in passes:  # On the host, where the order of additions is fixed.
            sums.index_add_(0, owners[batch], own.cpu())
        return dict(zip(texts, normalize(sums, dim=1).numpy(), strict=True))

    def _embed_images(self, pictures: dict[bytes, Picture]) -> dict[bytes, torch.Tensor]:
        """[5, width] for each: the class token, then the mean patch at four depths.

        Early blocks keep the textures and strokes that the last ones have learned to ignore.
        """
        if not pictures:
            return {}
        processor, model, options = self._image
        side, size = self.settings.image_embedder_size, self._widening * _IMAGES_A_PASS
        images = ([picture.load()] for picture in pictures.values())
        prepare = partial(pixels_of, size=side, processor=processor)
        prepared, passes = read_ahead(prepare, images, size, self._device), []
        while batch := [*islice(prepared, size)]:
            pixels = torch.cat(batch).to(self._device, torch.float32)
            output = model(pixels, output_hidden_states=True, **options)
            blocks = output.hidden_states
            if blocks[-1].ndim != 3:
                raise SettingsError("router.image_embedder: name a vision transformer.")
            norm = getattr(model, "layernorm", lambda states: layer_norm(states, states.shape[-1:]))
            taps = [norm(blocks[round(depth * (len(blocks) - 1))]) for depth in _DEPTHS]
            parts = torch.stack([taps[0][:, 0], *(tap[:, 1:].mean(1) for tap in taps)], 1)
            passes.append(normalize(parts, dim=2))
        return dict(zip(pictures, torch.cat(passes).cpu(), strict=True))

    @cached_property
    def _text(self) -> tuple[Any, Any]:
        tokenizer = self._load(transformers.AutoTokenizer, "text")
        return tokenizer, self._ready(self._load(transformers.AutoModel, "text"))

    @cached_property
    def _image(self) -> tuple[Any, Any, dict[str, bool]]:
        whole = self._load(transformers.AutoModel, "image")
        model = self._ready(getattr(whole, "vision_model", whole))
        return self._load(transformers.AutoImageProcessor, "image"), model, any_size_options(model)

    def _load(self, loader: Any, kind: str) -> Any:
        source = ModelSource.of_embedder(self.settings, f"{kind}_embedder")
        # Given a hub name, transformers asks for optional files, for minutes if the hub is down.
        files = ["config.json", "model.safetensors", *_INPUT_FILES[kind]]
        return source.from_cache(files).load(loader)

    def _ready(self, model: Any) -> Any:
        model.requires_grad_(False).eval().to(self._device, torch.float32)
        pack_linear_layers(model.modules())
        return model


def _batch_size(lengths: list[int]) -> int:
    """How many of these texts, which get shorter, can share a pass with little padding."""
    return int(np.searchsorted(np.cumsum(lengths[0] - np.array(lengths)), _MOST_PADDING, "right"))
