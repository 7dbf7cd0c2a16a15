"""What trains for one domain under LEAR: both branches and a new expert."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cfr_ray.lear.backbone import Branches, Vit
from cfr_ray.lear.expert import Expert, dump_branches, load_branches
from cfr_ray.lear.losses import gaussian_kl, hsic, mutual_information
from cfr_ray.method import Files, Lesson
from cfr_ray.settings import Settings

Rows = Sequence[Mapping[str, Tensor]]
_PROBE_ROWS = 8192


class LearTrainee(nn.Module):
    def __init__(self, settings: Settings, lesson: Lesson, vit: Vit) -> None:
        super().__init__()
        self._lear, self._train = settings.lear, settings.train
        self._device, self._dtype = vit.device, vit.dtype
        self.branches = Branches(vit.top)
        if start := lesson.start if self._lear.isolate else lesson.shared:
            load_branches(self.branches, start.read())
        self.frozen = copy.deepcopy(self.branches)
        # Isolated experts never see the new branches, so they have no predictions to keep.
        earlier = () if self._lear.isolate or not self._lear.mi_weight else lesson.earlier
        self.earlier = nn.ModuleList(Expert.load(expert.read()) for expert in earlier)
        old = Expert.load(lesson.start.read()) if lesson.start else None
        labels = sorted({*lesson.labels, *(old.labels if old else ())})
        self.expert = Expert(vit.width, self._lear.width, labels)
        self._classes = {label: index for index, label in enumerate(labels)}
        if ancestor := old or (lesson.nearest and Expert.load(lesson.nearest.read())):
            self.expert.inherit(ancestor)
        self.to(vit.device, vit.dtype).eval()  # No dropout: the frozen copies must be comparable.
        if self._lear.probe_start and old is None:
            self._fit_classifier(lesson)
        self.branches.requires_grad_(True)

    def forward(self, rows: Rows) -> Tensor:
        lear, (hidden, classes) = self._lear, self._batch(rows)
        global_features, local_features = self.branches(hidden)
        logits = self.expert(global_features, local_features)
        loss = nn.functional.cross_entropy(logits.float(), classes, label_smoothing=lear.smoothing)
        if len(self.earlier):
            frozen = self.frozen.global_top(hidden)
            agreements = [
                mutual_information(
                    expert(global_features, local_features), expert(frozen, local_features)
                )
                for expert in self.earlier
            ]
            loss = loss - lear.mi_weight * torch.stack(agreements).mean()
        if lear.kl_weight:
            frozen = self.frozen.local_top(hidden)
            loss = loss + lear.kl_weight * gaussian_kl(local_features, frozen)
        if lear.hsic_weight:
            loss = loss + lear.hsic_weight * hsic(global_features, local_features)
        return loss * len(rows)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": list(self.expert.parameters()), "lr": self._train.learning_rate},
            {"params": list(self.branches.parameters()), "lr": self._lear.backbone_learning_rate},
        ]

    def export(self) -> dict[str, Files]:
        if self._lear.isolate:
            return {"expert": self.expert.dump() | dump_branches(self.branches)}
        return {"expert": self.expert.dump(), "shared": dump_branches(self.branches)}

    def _batch(self, rows: Rows) -> tuple[Tensor, Tensor]:
        hidden = torch.stack([row["hidden"] for row in rows]).to(self._device, self._dtype)
        classes = [self._classes[row["label"].numpy().tobytes().decode()] for row in rows]
        return hidden, torch.tensor(classes, device=self._device)

    def _fit_classifier(self, lesson: Lesson) -> None:
        """Start from a linear probe, so that a random head's gradients do not bend the branches."""
        count = len(lesson.rows)
        chosen = torch.linspace(0, count - 1, min(count, _PROBE_ROWS)).round().long()
        inputs, targets = [], []
        with torch.no_grad():
            for part in chosen.split(self._train.batch_size):
                hidden, classes = self._batch([lesson.rows.read(i).tensors for i in part.tolist()])
                inputs.append(torch.stack(self.branches(hidden)))
                targets.append(classes)
            self.expert.standardise(*(both := torch.cat(inputs, 1)))
            features, classes = self.expert.joined(*both).float(), torch.cat(targets)
        mean = features.mean(0)
        probe = nn.Linear(features.shape[1], len(self._classes), device=self._device)
        for parameter in probe.parameters():
            nn.init.zeros_(parameter)
        optimizer = torch.optim.LBFGS(
            probe.parameters(), max_iter=60, line_search_fn="strong_wolfe"
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(probe(features - mean), classes)
            loss = loss + self._lear.probe_decay * probe.weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)
        weight = probe.weight.detach()
        self.expert.classifier.load_state_dict(
            {"weight": weight, "bias": probe.bias - weight @ mean}
        )
