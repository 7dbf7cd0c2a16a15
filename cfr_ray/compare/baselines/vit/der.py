"""DER++: Buzzega et al. 2020, Dark Experience for General Continual Learning.

Replay keeps each row's logits beside its class. A replayed row adds α times the squared error to
those logits, and β times its cross-entropy.

Departures: only the ViT's last blocks train, as in LEAR, and no image is augmented. The buffer is
the one that all methods here share, and not a reservoir, so a row's logits are those at the end of
its domain. One draw of rows serves both terms.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from cfr_ray.compare.baselines.base import Baseline, Experiment
from cfr_ray.compare.baselines.vit.classifier import Rows
from cfr_ray.compare.baselines.vit.rows import bytes_of
from cfr_ray.compare.baselines.vit.stages import in_turn
from cfr_ray.compare.baselines.vit.tuned import Tuned

ALPHA, BETA = 0.2, 0.5


class DarkReplay(Tuned):
    def begin(self, replayed: Iterable[Rows]) -> None:
        for rows in replayed:
            for row, logits in zip(rows, self.logits(rows), strict=True):
                self.kept.setdefault(bytes_of(row["digest"]).hex(), logits)

    def forward(self, rows: Rows) -> Tensor:
        logits, classes = self.logits(rows), self.classes(rows)
        losses = cross_entropy(logits[:, : self.stage.end], classes, reduction="none")
        pairs = zip(rows, logits, strict=True)
        then = torch.stack(
            [self.kept.get(bytes_of(row["digest"]).hex(), now) for row, now in pairs]
        )
        replayed = ALPHA * (logits - then).square().mean(1) + BETA * losses
        return torch.where(classes < self.stage.first, replayed, losses).sum()


def build(experiment: Experiment) -> Baseline:
    return in_turn(experiment, "DER++", DarkReplay, replay=True, first_as=Tuned)
