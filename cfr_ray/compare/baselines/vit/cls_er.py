"""CLS-ER: Arani et al. 2022, Learning Fast, Learning Slow: A General Continual Learning Method
based on Complementary Learning System.

Two moving averages follow the working model: a plastic one that is updated often, and a stable one
that is updated less often. On a replayed row, the working model's logits are also pulled to those
of the average that is surer of the row's class. The stable model answers.

Departures: only the ViT's last blocks train, as in LEAR, and no image is augmented. The buffer is
the one that all methods here share, and not a reservoir.
"""

import random
import sys
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.compare.baselines.vit.classifier import Rows
from cfr_ray.compare.baselines.vit.stages import in_turn
from cfr_ray.compare.baselines.vit.tuned import Tuned

_CHANCE_OF_AN_UPDATE = {"plastic": 0.9, "stable": 0.7}
_DECAY, _CONSISTENCY = 0.999, 0.1


class TwoMemories(Tuned):
    # A checkpoint would lack the averages, so an interrupted stage starts again.
    changes = {**Tuned.changes, "train.checkpoint_minutes": sys.maxsize}

    def begin(self, replayed: Iterable[Rows]) -> None:
        self.kept.setdefault("steps", torch.tensor(0))
        for memory in _CHANCE_OF_AN_UPDATE:
            for name, weight in self.net.named_parameters():
                self.kept.setdefault(f"{memory}.{name}", weight.float().clone())

    def forward(self, rows: Rows) -> Tensor:
        logits, classes = super().scores(rows), self.classes(rows)
        loss = cross_entropy(logits, classes, reduction="sum")
        if old := (classes < self.stage.first).nonzero()[:, 0].tolist():
            target = self.surer_logits([rows[at] for at in old])
            # The cross-entropy is a mean over twice as many rows as this term.
            loss = loss + 2 * _CONSISTENCY * (logits[old] - target).square().mean(1).sum()
        return loss

    def surer_logits(self, rows: Rows) -> Tensor:
        plastic, stable = (self.recalled(memory, rows) for memory in _CHANCE_OF_AN_UPDATE)
        classes = self.classes(rows)[:, None]
        by_stable = stable.softmax(1).gather(1, classes) > plastic.softmax(1).gather(1, classes)
        return torch.where(by_stable, stable, plastic)

    @torch.no_grad()
    def recalled(self, memory: str, rows: Rows) -> Tensor:
        names, hidden = dict(self.net.named_parameters()), self.stacked(rows, "hidden")
        weights = {name: self.kept[f"{memory}.{name}"].to(hidden) for name in names}
        logits: Tensor = functional_call(self.net, weights, hidden).float()
        return logits[:, : self.stage.end]

    @torch.no_grad()
    def after_step(self) -> None:
        steps = int(self.kept["steps"].add_(1))
        chance, decay = random.Random(steps), min(1 - 1 / (steps + 1), _DECAY)
        for memory, often in _CHANCE_OF_AN_UPDATE.items():
            if chance.random() < often:
                for name, weight in self.net.named_parameters():
                    self.kept[f"{memory}.{name}"].lerp_(weight.float(), 1 - decay)

    def scores(self, rows: Rows) -> Tensor:
        return self.recalled("stable", rows)


def build(experiment: Experiment) -> Baseline:
    return in_turn(experiment, "CLS-ER", TwoMemories, replay=True)
