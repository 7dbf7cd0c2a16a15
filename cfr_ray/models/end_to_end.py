"""Running a batch of rows as one long row, with no padding."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from cfr_ray.models import row_attention
from cfr_ray.models.families.family import Seen
from cfr_ray.models.language_model import LanguageModel, Row, image_tensors, images_of
from cfr_ray.models.row_attention import FlashRows, SeparateRows


def hidden_end_to_end(model: LanguageModel, rows: Sequence[Row], filler: Seen | None) -> Tensor:
    """Return the last hidden states of all rows in turn, as [tokens, width].

    The decoder's attention must be `ROW_ATTENTION`. `filler` is as in `LanguageModel.inputs`.
    """
    lengths = [len(row["ids"]) for row in rows]
    images = [image for row in rows for image in images_of(row)]
    joined = {"ids": torch.cat([row["ids"] for row in rows]), **image_tensors(images)}
    inputs = model.inputs([joined], filler=filler)
    device = inputs.embeds.device
    places = torch.cat([torch.arange(length) for length in lengths]).to(device, non_blocking=True)
    if inputs.positions is not None:
        # These count on through the joined row, and each row must count from 0.
        firsts = torch.arange(len(places), device=device) - places
        inputs = replace(inputs, positions=inputs.positions - inputs.positions[:, firsts])
    layout: FlashRows | SeparateRows = SeparateRows(lengths, inputs.ahead)
    if inputs.ahead is None and row_attention.takes_flash(model.config, inputs.embeds):
        bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        layout = FlashRows(bounds.to(device, non_blocking=True), max(lengths))
    return model.hidden(inputs, attention_mask=None, position_ids=places[None], rows=layout)[0]
