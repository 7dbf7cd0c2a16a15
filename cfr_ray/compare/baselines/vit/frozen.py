"""What the prompt and adapter methods share: a frozen ViT that they reach into, and one head."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, scaled_dot_product_attention

from cfr_ray.compare.baselines.vit.classifier import Classifier, Rows, Stage
from cfr_ray.compare.baselines.vit.rows import before_all_blocks
from cfr_ray.config.settings import Settings
from cfr_ray.errors import SettingsError
from cfr_ray.models.vit import Vit


class OnFrozenVit(Classifier):
    """While it trains, the classes of other domains are masked, as in these methods' code."""

    encoder = before_all_blocks
    changes = {"train.optimizer": "adamw"}

    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        self.blocks: Sequence[Any] = [*vit.lower, *vit.top.blocks]
        self.width: int = vit.model.config.hidden_size
        self.head = nn.Linear(self.width, len(stage.names))

    def features(self, rows: Rows) -> Tensor:
        raise NotImplementedError

    def penalty(self, rows: Rows) -> Tensor | float:
        """Summed over the rows."""
        return 0.0

    def scores(self, rows: Rows) -> Tensor:
        logits: Tensor = self.head(self.features(rows)).float()
        return logits[:, : self.stage.end]

    def forward(self, rows: Rows) -> Tensor:
        first = self.stage.first
        logits, classes = self.scores(rows)[:, first:], self.classes(rows) - first
        return cross_entropy(logits, classes, reduction="sum") + self.penalty(rows)

    def through_blocks(self, tokens: Tensor) -> Tensor:
        for block in self.blocks:
            tokens = block(tokens)
        normed: Tensor = self.vit.top.norm(tokens)
        return normed

    def per_domain(self, start: Callable[[], Tensor]) -> nn.ParameterList:
        """A tensor for each domain, of which only the new domain's trains."""
        numbers = range(len(self.stage.classes))
        return nn.ParameterList(nn.Parameter(start(), n == self.stage.number) for n in numbers)

    def so_far(self, per_domain: nn.ParameterList) -> Tensor:
        return torch.stack(list(per_domain)[: self.stage.number + 1])

    def cosines(self, rows: Rows, keys: Tensor) -> Tensor:
        """[rows, keys], of each row's query."""
        return normalize(self.stacked(rows, "query"), dim=1) @ normalize(keys, dim=1).T

    def new_keys(self, *count: int) -> Tensor:
        """Short ones, so that a few steps can turn them."""
        return 0.02 * torch.randn(*count, self.width)

    @contextmanager
    def prefixed(self, prefixes: Mapping[int, Tensor]) -> Iterator[None]:
        """Prefix tuning. By block: [rows, 2, length, width], the further keys and values."""
        with ExitStack() as undo:
            for number, prefix in prefixes.items():
                attention = getattr(self.blocks[number], "attention", None)
                if attention is None or not hasattr(attention, "k_proj"):
                    raise SettingsError(f"backbone.model: {self.vit.name} takes no prefixes.")
                attention.forward = partial(_attend, attention, prefix)
                undo.callback(delattr, attention, "forward")
            yield

    @contextmanager
    def beside_the_mlps(self, adapter: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
        """Add to each block's MLP what the adapter makes of the block's number and that input."""

        def add(number: int, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
            return output + adapter(number, given[0])

        with ExitStack() as hooks:
            for number, block in enumerate(self.blocks):
                hooks.enter_context(block.mlp.register_forward_hook(partial(add, number)))
            yield


class WithDomainKeys(OnFrozenVit):
    """A key for each domain is pulled to its rows' queries. The nearest names a row's domain."""

    pull: float

    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        self.keys = self.per_domain(self.new_keys)

    def domains(self, rows: Rows) -> Tensor:
        nearest = self.cosines(rows, self.so_far(self.keys)).argmax(1)
        return torch.full_like(nearest, self.stage.number) if self.training else nearest

    def penalty(self, rows: Rows) -> Tensor:
        return self.pull * (1 - self.cosines(rows, self.keys[self.stage.number][None])).sum()


def _attend(
    attention: Any, prefix: Tensor, hidden: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    keys, values = attention.k_proj(hidden), attention.v_proj(hidden)
    parts = (
        attention.q_proj(hidden),
        torch.cat([prefix[:, 0].to(keys), keys], 1),
        torch.cat([prefix[:, 1].to(values), values], 1),
    )
    query, key, value = (p.unflatten(2, (-1, attention.head_dim)).transpose(1, 2) for p in parts)
    attended = scaled_dot_product_attention(query, key, value)
    return attention.o_proj(attended.transpose(1, 2).flatten(2)), None
