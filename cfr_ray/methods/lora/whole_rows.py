"""Rows for the general path: all that the model's own processor makes of them."""

from collections.abc import Sequence
from difflib import SequenceMatcher

import torch
from PIL import Image
from torch import Tensor

from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.language_model import Row
from cfr_ray.models.prompts.prompter import Prompter

_PER_TOKEN, _OTHER = "token.", "input."


def whole_row(
    sample: Sample, prompter: Prompter, images: Sequence[Image.Image], *, answers: bool
) -> Encoded:
    text = prompter.tokens(sample, None, answers=answers)
    length, tensors = len(text.words), dict[str, Tensor]()
    prompt, learned, words = text.ids[:length], text.learned[:length], text.words
    if images:
        ids, places, inputs = prompter.processed(sample, images)
        learned, words = [False] * len(ids), [False] * len(ids)
        # The processor has put its images' tokens among those of the text.
        for old, new, size in SequenceMatcher(None, prompt, ids, False).get_matching_blocks():
            learned[new : new + size] = text.learned[old : old + size]
            words[new : new + size] = text.words[old : old + size]
        shape, prompt = inputs.pop("input_ids").shape, ids
        places += places[-1:] * (len(text.ids) - length)
        for key, value in inputs.items():
            per_token = value.shape[:2] == shape and not value.is_floating_point()
            tensors[(_PER_TOKEN if per_token else _OTHER) + key] = (
                value[:, places] if per_token else value
            )
    ids, learned = prompt + text.ids[length:], learned + text.learned[length:]
    prompter.require_room(len(ids), answers=answers)
    tensors |= {"ids": torch.tensor(ids), "words": torch.tensor(words)}
    if answers:
        tensors["learned"] = torch.tensor(learned)
    return Encoded(tensors, length=len(ids), targets=sum(learned), raw=sample.raw)


def whole_rows(samples: Sequence[Sample], prompter: Prompter, *, answers: bool) -> list[Encoded]:
    return [
        whole_row(sample, prompter, [each.load() for each in sample.images], answers=answers)
        for sample in samples
    ]


def model_inputs(row: Row, backbone: Backbone) -> dict[str, Tensor]:
    """For the model's `forward` and `generate`."""
    ids = row["ids"][None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for key, value in row.items():
        if key.startswith(_PER_TOKEN):
            inputs[key.removeprefix(_PER_TOKEN)] = value[:, : ids.shape[1]]
        elif key.startswith(_OTHER):
            inputs[key.removeprefix(_OTHER)] = value
    return backbone.place(inputs)
