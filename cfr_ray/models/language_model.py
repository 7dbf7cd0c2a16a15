"""The part of a backbone that runs after the vision tower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, takewhile
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cfr_ray.models.families.family import Family, Seen

_TOKENS_WORTH_A_PASS = 64
_MOST_PACKED, _WORTH_PACKING = 1024, 0.8

Row = Mapping[str, Tensor]
"""`ids`, and each image's `Seen` under keys such as `image0.patches`."""


def image_tensors(images: Sequence[Seen]) -> dict[str, Tensor]:
    return {f"image{n}.{key}": each for n, seen in enumerate(images) for key, each in seen.items()}


def images_of(row: Row) -> list[Seen]:
    starts = takewhile(lambda start: f"{start}patches" in row, (f"image{n}." for n in count()))
    return [{k.removeprefix(s): each for k, each in row.items() if k.startswith(s)} for s in starts]


@dataclass(frozen=True)
class Inputs:
    """What the language model is told of each token. Each is [rows, tokens, …]."""

    embeds: Tensor
    positions: Tensor | None = None
    """On each axis, for a family that has several."""
    deep: Tensor | None = None
    """What is added after each of the first layers."""
    ahead: Tensor | None = None
    """How many later tokens it sees."""

    def __getitem__(self, part: tuple[slice, slice]) -> "Inputs":
        return Inputs(*(None if each is None else each[part] for each in vars(self).values()))  # type: ignore[arg-type]

    @classmethod
    def end_to_end(cls, parts: Sequence["Inputs"]) -> "Inputs":
        """Single rows as one. What only some have is zero in the others."""
        fields = {}
        for name in vars(parts[0]):
            own = [getattr(part, name) for part in parts]
            if given := [each for each in own if each is not None]:
                zeros = (given[0].new_zeros(p.embeds.shape[:2] + given[0].shape[2:]) for p in parts)
                own = own if len(given) == len(own) else [*map(_either, own, zeros)]
                fields[name] = torch.cat(own, 1)
        return cls(**fields)


def _either(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first


class LanguageModel(nn.Module):
    def __init__(self, model: Any, family: Family, projector: nn.Module | None) -> None:
        super().__init__()
        self.decoder = model.get_decoder()
        self.head = model.get_output_embeddings()
        self.projector, self.family = projector, family
        self.config = model.config.get_text_config()
        self.image_token_id: int = getattr(model.config, "image_token_id", -1)

    def inputs(
        self, rows: Sequence[Row], projector: nn.Module | None = None, filler: Seen | None = None
    ) -> Inputs:
        """Padded on the right. No token sees the padding after it, so that needs no mask.

        `filler` goes through the projector, to no effect, when the rows have no image.
        """
        table, family = self.decoder.get_input_embeddings(), self.family
        ids = pad_sequence([row["ids"] for row in rows], batch_first=True, padding_value=-2).cpu()
        is_image, device = ids == self.image_token_id, table.weight.device
        embeds: Tensor = table(ids.masked_fill(is_image, 0).clamp(min=0).to(device))
        by_row, inputs = [images_of(row) for row in rows], Inputs(embeds)
        if family.position_axes > 1:
            positions = torch.stack([*map(family.positions, is_image, by_row)])
            inputs = replace(inputs, positions=positions.to(device))
        images = [_placed(image, embeds) for own in by_row for image in own]
        if (projector := projector or self.projector) is None or not (images or filler):
            return inputs
        projected = family.project(projector, images or [_placed(filler or {}, embeds)])
        if not images:
            return replace(inputs, embeds=embeds + 0 * projected.sum())
        if family.attends_within_images:
            inputs = replace(inputs, ahead=torch.tensor([*map(tokens_ahead, is_image)]).to(device))
        is_image = is_image.to(device)
        if "deep" in images[0]:
            deep = embeds.new_zeros(*ids.shape, *images[0]["deep"].shape[1:])
            deep[is_image] = torch.cat([image["deep"] for image in images])
            inputs = replace(inputs, deep=deep)
        return replace(
            inputs, embeds=embeds.masked_scatter(is_image[..., None], projected.to(embeds))
        )

    def hidden(self, inputs: Inputs, cache: Any = None, **options: Any) -> Tensor:
        states: Tensor = self._run(inputs, cache, **options).last_hidden_state
        return states

    def hidden_of_rows(self, inputs: Inputs, lengths: Sequence[int]) -> Tensor:
        """As `hidden`, but for the states of the padding.

        On a CPU, short rows run end to end, with no padding and with their common start once.
        """
        embeds, (rows, width) = inputs.embeds, inputs.embeds.shape[:2]
        window = getattr(self.config, "sliding_window", None) or width
        is_plain = inputs.positions is None and inputs.deep is None and inputs.ahead is None
        if not (embeds.is_cpu and is_plain and width <= window):
            return self.hidden(inputs)
        shared, places = min(_common_start(embeds), *lengths), torch.arange(width)
        kept = places < torch.tensor(lengths)[:, None]
        kept[1:, :shared] = False
        if kept.sum() > min(_MOST_PACKED, _WORTH_PACKING * rows * width):
            return self.hidden(inputs)
        row, place = kept.nonzero().T
        sees = (place[:, None] >= place) & ((row[:, None] == row) | (place < shared))
        mask = embeds.new_zeros(sees.shape).masked_fill_(~sees, -torch.inf)[None, None]
        packed = self.hidden(
            Inputs(embeds[kept][None]), attention_mask=mask, position_ids=place[None]
        )
        sources = kept.flatten().cumsum(0).view(rows, width) - 1
        return packed[0, torch.where(places < shared, places, sources)]

    def layers(self, inputs: Inputs, depths: Sequence[float], cache: Any = None) -> list[Tensor]:
        """The hidden states at these shares of the model's depth. An empty `cache` is filled."""

        def states(part: Inputs) -> list[Tensor]:
            return at_depths(
                self._run(part, cache, output_hidden_states=True).hidden_states, depths
            )

        # What all rows start with, such as a system prompt, is read once.
        shared, rows = _common_start(inputs.embeds), len(inputs.embeds)
        if shared * (rows - 1) < _TOKENS_WORTH_A_PASS or inputs.ahead is not None:
            return states(inputs)
        cache = transformers.DynamicCache() if cache is None else cache
        starts = states(inputs[:1, :shared])
        cache.batch_repeat_interleave(rows)
        pairs = zip(starts, states(inputs[:, shared:]), strict=True)
        return [torch.cat([start.expand(rows, -1, -1), rest], 1) for start, rest in pairs]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.family.logits(self.head(hidden).float())

    def _run(self, inputs: Inputs, cache: Any, **options: Any) -> Any:
        if inputs.positions is not None:
            options["position_ids"] = inputs.positions.permute(2, 0, 1)
        if (deep := inputs.deep) is not None:
            options["visual_pos_masks"] = deep.new_ones(deep.shape[:2], dtype=torch.bool)
            options["deepstack_visual_embeds"] = deep.flatten(0, 1).unbind(1)
        if inputs.ahead is not None and "attention_mask" not in options:
            places = torch.arange(inputs.ahead.shape[1], device=inputs.ahead.device)
            windows = {"full_attention": None, "sliding_attention": self.config.sliding_window}
            options["attention_mask"] = {
                kind: attention_mask(places[None], inputs.ahead, len(places), window, inputs.embeds)
                for kind, window in windows.items()
            }
        return self.decoder(
            inputs_embeds=inputs.embeds, cache=cache, use_cache=cache is not None, **options
        )


def _common_start(embeds: Tensor) -> int:
    return int((embeds == embeds[0]).all(2).all(0)[:-1].cumprod(0).sum())


def at_depths(layers: Sequence[Tensor], depths: Sequence[float]) -> list[Tensor]:
    return [layers[round(depth * (len(layers) - 1))] for depth in depths]


def tokens_ahead(is_image: Tensor) -> list[int]:
    """For each token of a row, how many of its image follow it."""
    runs = ((image, len([*run])) for image, run in groupby(is_image.tolist()))
    return [left * image for image, size in runs for left in reversed(range(size))]


def attention_mask(
    places: Tensor, ahead: Tensor, keys: int, window: int | None, like: Tensor
) -> Tensor:
    """To add to the scores, [rows, 1, queries, keys], for queries at these places in their rows."""
    back = places[:, None, :, None] - torch.arange(keys, device=places.device)
    unseen = (back < -ahead[:, None, :, None]) | (back >= (window or keys))
    return like.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)


def _placed(image: Seen, like: Tensor) -> Seen:
    return {k: v.to(like if v.is_floating_point() else like.device) for k, v in image.items()}
