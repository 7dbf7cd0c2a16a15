"""LoRA for inference, where each row of a batch may use other experts.

PEFT trains and saves experts, but it selects adapters through hooks that it installs per call,
and cannot weight several for one row.
"""

import copy
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, pairwise, starmap, takewhile
from typing import NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from cfr_ray.data.weights import Mix, Weights
from cfr_ray.errors import InputError
from cfr_ray.models.backbone import Backbone
from cfr_ray.models.language_model import Row
from cfr_ray.models.peft_files import CONFIG_FILE, PREFIX, WEIGHTS_FILE, scale_of

CUE_KEY = "alora_invocation_tokens"


def layer_pattern(layers: Sequence[str]) -> str:
    """A regular expression for these full names, with the block numbers left open."""
    return "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(n)) for n in layers}))


def from_position(starts: Sequence[int], width: int, device: torch.device) -> Tensor:
    """[rows, width, 1], true from each row's start on."""
    return (torch.arange(width) >= torch.tensor(starts)[:, None]).to(device)[..., None]


Updates = dict[str, tuple[Tensor, Tensor]]
"""Per layer, Aᵀ [in, rank] and the scaled Bᵀ [rank, out]."""


@dataclass(frozen=True)
class Adapter:
    updates: Updates
    rank: int
    projector: nn.Module | None
    reach: int | None
    """On how many of a prompt's last tokens it acts. None is on all."""
    is_finite: bool


class Span(NamedTuple):
    """Some of one row's tokens."""

    mix: Mix
    tokens: int
    unread: int
    """How much of the row's prompt is left at the span's start."""


class _Range(NamedTuple):
    expert: Weights
    share: float
    first: int
    end: int


_Active = tuple[Updates, slice | None, Tensor | float]
"""With the tokens that they act on, unless that is all, and their share."""


class Experts:
    """Puts experts on a backbone's linear layers, keeping at most `capacity` in memory."""

    def __init__(self, backbone: Backbone, capacity: int) -> None:
        self._backbone = backbone
        self._layers = backbone.linear_layers()
        self._active: list[_Active] = []
        self._stacked: dict[Weights, slice] = {}
        self._stack: Updates = {}
        self.load = lru_cache(capacity)(self._read)
        for name, layer in self._layers.items():
            layer.forward = partial(self._forward, name, layer.forward)

    def applied(self, spans: Sequence[Span]) -> AbstractContextManager[None]:
        """For a pass that holds these spans end to end, those of one token first."""
        ranges, start = list[_Range](), 0
        for mix, tokens, unread in spans:
            for expert, share in mix:
                idle = max(0, unread - (self.load(expert).reach or unread))
                if ranges and ranges[-1][:2] == (expert, share) and ranges[-1].end == start + idle:
                    ranges[-1] = ranges[-1]._replace(end=start + tokens)
                elif idle < tokens:
                    ranges.append(_Range(expert, share, start + idle, start + tokens))
            start += tokens
        singles = sum(1 for _ in takewhile(lambda span: span.tokens == 1, spans))
        active: list[tuple[Updates, slice, Tensor | float]] = []
        if len(short := [each for each in ranges if each.end <= singles]) > 1:
            active.append(self._side_by_side(short))
            ranges = [each for each in ranges if each.end > singles]
        active += [(self.load(r.expert).updates, slice(r.first, r.end), r.share) for r in ranges]
        return self._acting([(u, None if at == slice(0, start) else at, s) for u, at, s in active])

    def applied_side_by_side(self, joined: Updates, shares: Tensor) -> AbstractContextManager[None]:
        """For a pass whose tokens have these shares of the joined experts: [tokens, rank]."""
        return self._acting([(joined, None, shares)])

    def applied_to_one_row(self, mix: Mix, answer: int = 0) -> AbstractContextManager[None]:
        """For any passes of one row: its whole prompt and `answer` tokens, or its last token."""
        adapters = [(self.load(expert), share) for expert, share in mix]
        return self._acting(
            [
                (a.updates, slice(-a.reach - answer, None) if a.reach else None, share)
                for a, share in adapters
            ]
        )

    def applied_with_answer(self, mix: Mix, row: Row) -> AbstractContextManager[None]:
        """For a row that was encoded for training."""
        return self.applied_to_one_row(mix, len(row["ids"]) - len(row["words"]))

    @contextmanager
    def _acting(self, active: list[_Active]) -> Iterator[None]:
        self._active = active
        try:
            yield
        finally:
            self._active = []

    def projector(self, mix: Mix) -> nn.Module | None:
        """The own projector of the expert with the largest share, if it has one."""
        return self.load(max(mix, key=lambda item: item[1])[0]).projector if mix else None

    def _side_by_side(self, ranges: Sequence[_Range]) -> tuple[Updates, slice, Tensor]:
        """Several experts as one of their summed rank, since a short pass pays for each product.

        Joining them takes a copy, which is kept while it has all of them and few others.
        """
        experts = dict.fromkeys(each.expert for each in ranges)
        if not experts.keys() <= self._stacked.keys() or len(self._stacked) > 2 * len(experts):
            self._stacked, self._stack = {}, {}  # The old copy goes before the new one comes.
            adapters = [self.load(expert) for expert in experts]
            self._stack = _joined(adapters)
            ends = accumulate((adapter.rank for adapter in adapters), initial=0)
            self._stacked = dict(zip(experts, starmap(slice, pairwise(ends)), strict=True))
        shares = torch.zeros(ranges[-1].end, max(each.stop for each in self._stacked.values()))
        for expert, share, first, end in ranges:
            shares[first:end, self._stacked[expert]] = share
        placed = shares.to(self._backbone.device, self._backbone.dtype)
        return self._stack, slice(0, len(shares)), placed

    def _forward(self, name: str, frozen: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        out = frozen(x)
        for updates, tokens, share in self._active:
            if update := updates.get(name):
                inputs, outputs = x.flatten(0, -2), out.flatten(0, -2)
                if tokens:
                    inputs, outputs = inputs[tokens], outputs[tokens]
                if isinstance(share, Tensor):
                    outputs.addmm_(torch.mm(inputs, update[0]).mul_(share), update[1])
                else:
                    outputs.addmm_(torch.mm(inputs, update[0]), update[1], alpha=share)
        return out

    def _read(self, expert: Weights) -> Adapter:
        backbone, files = self._backbone, expert.read()
        config = json.loads(files[CONFIG_FILE])
        tensors = {
            key.removeprefix(PREFIX): tensor.to(backbone.device, backbone.dtype)
            for key, tensor in safetensors.torch.load(files[WEIGHTS_FILE]).items()
        }
        rank, scale = config["r"], scale_of(config)
        updates = {}
        for name in self._layers:
            if (down := tensors.pop(f"{name}.lora_A.weight", None)) is not None:
                up = tensors.pop(f"{name}.lora_B.weight") * scale
                updates[name] = down.T.contiguous(), up.T.contiguous()
        prefix = f"{backbone.projector_name}."
        own = {k.removeprefix(prefix): tensors.pop(k) for k in [*tensors] if k.startswith(prefix)}
        if tensors:
            raise InputError(f"The expert does not fit {backbone.name}: it has {min(tensors)}.")
        projector = None
        if own:
            projector = copy.deepcopy(backbone.model.get_submodule(backbone.projector_name))
            weights = projector.state_dict()
            for name in [key.removesuffix(".lora_A.weight") for key in own if ".lora_A." in key]:
                down, up = (own.pop(f"{name}.lora_{half}.weight").float() for half in "AB")
                weights[f"{name}.weight"] = weights[f"{name}.weight"].float() + scale * up @ down
            projector.load_state_dict(weights | own)
        reach = len(config.get(CUE_KEY) or ()) or None
        total = sum(half.sum(dtype=torch.float32) for pair in updates.values() for half in pair)
        return Adapter(updates, rank, projector, reach, math.isfinite(total))


def _joined(adapters: Sequence[Adapter]) -> Updates:
    """An adapter that leaves a layer alone gets zeros there."""
    joined = {}
    for name, (down, up) in {k: v for each in adapters for k, v in each.updates.items()}.items():
        pairs = [
            each.updates.get(name)
            or (down.new_zeros(len(down), each.rank), up.new_zeros(each.rank, up.shape[1]))
            for each in adapters
        ]
        joined[name] = torch.cat([a for a, _ in pairs], 1), torch.cat([b for _, b in pairs])
    return joined
