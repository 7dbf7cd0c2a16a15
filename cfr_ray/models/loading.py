"""Loading a chat model as the `backbone.*` settings say, and counting its weights beforehand."""

from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import nn

from cfr_ray.config.settings import BackboneSettings, DType
from cfr_ray.models.backbone import linear_layers
from cfr_ray.models.families.family import family_of
from cfr_ray.models.hardware import inference_dtype, total_bytes, training_dtype
from cfr_ray.models.hub import pretrained
from cfr_ray.models.memory import Footprint
from cfr_ray.models.quantizing import quantization_config, require_bitsandbytes, round_only_weights

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
"""The model types that vLLM 0.36 refuses to run in float16."""


class ModelLoader:
    def __init__(self, model_class: Any, config: Any, settings: BackboneSettings) -> None:
        self._class, self._config, self._settings = model_class, config, settings

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        settings = self._settings
        if not settings.quantize:
            return pretrained(self._class, settings, dtype=dtype).to(device)
        layers = _language_layers(self._empty)
        untouched = (
            name
            for name, module in self._empty.named_modules()
            if isinstance(module, nn.Linear) and module not in layers
        )
        bits = quantization_config(settings.quantize, dtype, untouched)
        # With a device map, each layer is quantised as it is read.
        model = pretrained(
            self._class, settings, dtype=dtype, quantization_config=bits, device_map={"": device}
        )
        round_only_weights(model)
        return model

    def import_classes(self) -> None:
        """Those of every layer, which transformers imports only when a model needs them."""
        self._empty  # noqa: B018

    def safe_dtype(self, dtype: torch.dtype, setting: DType) -> torch.dtype:
        """Auto does not pick float16 for a model whose states are known to be too large for it."""
        types = self._config.model_type, self._config.get_text_config().model_type
        unsafe = dtype == torch.float16 and any(each in _OVERFLOW_FLOAT16 for each in types)
        return torch.float32 if unsafe and setting == "auto" else dtype

    def footprint(self, device: torch.device) -> Footprint:
        """From the config alone."""
        if self._settings.quantize:
            require_bitsandbytes()
        model, text = self._empty, self._config.get_text_config()
        layers, is_projector = _language_layers(model), family_of(self._config).is_projector
        projectors = (module for name, module in model.named_modules() if is_projector(name))
        return Footprint(
            weights=sum(weight.numel() for weight in model.parameters()),
            language_weights=sum(weight.numel() for weight in language_weights(model)),
            linear_weights=sum(layer.weight.numel() for layer in layers),
            projector_weights=sum(p.numel() for each in projectors for p in each.parameters()),
            linear_inputs=sum(layer.in_features for layer in layers),
            linear_outputs=sum(layer.out_features for layer in layers),
            blocks=getattr(text, "num_hidden_layers", 1),
            width=model.get_input_embeddings().weight.shape[1],
            vocabulary=model.get_input_embeddings().weight.shape[0],
            on_gpu=device.type == "cuda",
            capacity=total_bytes(device),
            auto_for_answering=self.safe_dtype(inference_dtype("auto", device), "auto").itemsize,
            auto_for_training=self.safe_dtype(training_dtype("auto", device), "auto").itemsize,
        )

    @cached_property
    def _empty(self) -> Any:
        """The model's modules, with no memory behind their weights."""
        with torch.device("meta"):
            return self._class.from_config(deepcopy(self._config), trust_remote_code=False)


def language_weights(model: Any) -> set[nn.Parameter]:
    """Those of the decoder and the head, and not of a vision tower or projector."""
    return {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}


def _language_layers(model: Any) -> set[nn.Linear]:
    return {layer for layer in linear_layers(model).values() if isinstance(layer, nn.Linear)}
