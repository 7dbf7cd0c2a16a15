"""The ViT's last blocks and one classifier, tuned by SGD: in turn, with replay, or jointly.

These are the blocks that one of LEAR's branches trains.
"""

import copy
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cfr_ray.compare.baselines.base import Baseline, Experiment, Part, Training
from cfr_ray.compare.baselines.vit.classifier import Classifier, Rows, Stage
from cfr_ray.compare.baselines.vit.rows import below_the_top, form_of
from cfr_ray.compare.baselines.vit.stages import answered_by, classes_of, in_turn, trainable
from cfr_ray.config.settings import Settings
from cfr_ray.models.vit import Vit


class Tuned(Classifier):
    encoder = below_the_top
    changes = {"train.optimizer": "sgd"}

    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__(settings, vit, stage)
        head = nn.Linear(vit.width, len(stage.names))
        self.net = nn.Sequential(copy.deepcopy(vit.top), head).requires_grad_(True)

    def logits(self, rows: Rows) -> Tensor:
        """Of the classes of later domains too."""
        logits: Tensor = self.net(self.stacked(rows, "hidden")).float()
        return logits

    def scores(self, rows: Rows) -> Tensor:
        return self.logits(rows)[:, : self.stage.end]

    def forward(self, rows: Rows) -> Tensor:
        return cross_entropy(self.scores(rows), self.classes(rows), reduction="sum")


def build(experiment: Experiment, *, replay: bool = False) -> Baseline:
    return in_turn(experiment, "One ViT, in turn", Tuned, replay=replay, first_as=Tuned)


def jointly(experiment: Experiment) -> Baseline:
    names, form = experiment.names, form_of(Tuned.encoder, experiment.settings)
    rows = [Part(name, form=form) for name in names]
    model = partial(trainable, Tuned, Stage(classes_of(experiment), len(names) - 1), 0)
    expert = experiment.train(
        Training("all domains", names, rows, build=model, changes=Tuned.changes)
    )
    experts = [expert.weights] * len(names)
    return replace(
        answered_by(experiment, "One ViT, jointly", Tuned, experts, expert), staged=False
    )
