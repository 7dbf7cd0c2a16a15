"""What trains for one domain under LEAR: both branches and a new expert."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Weights
from cfr_ray.methods.base import TrainingData
from cfr_ray.methods.lear.expert import Expert, dump_branches, load_branches
from cfr_ray.methods.lear.losses import gaussian_kl, hsic, mutual_information
from cfr_ray.methods.lear.probe import fit_probe
from cfr_ray.methods.lear.runner import encode_images
from cfr_ray.models.vit import Branches, Vit
from cfr_ray.training.trainable import TrainableModel, tensors_of

Rows = Sequence[Mapping[str, Tensor]]
_PROBE_ROWS = 8192


class TrainableLear(nn.Module, TrainableModel):
    def __init__(self, settings: Settings, data: TrainingData, vit: Vit) -> None:
        super().__init__()
        self._lear, self._train = settings.lear, settings.train
        self._vit = vit
        self._others: Rows = ()
        self.branches = Branches(vit.top)
        known = dict(data.previous.experts) if data.previous else {}
        shared = next((expert.shared for expert in known.values()), None)
        known.pop(data.domain, None)
        if start := data.start if self._lear.isolate else shared:
            load_branches(self.branches, start.read())
        self.frozen = copy.deepcopy(self.branches)
        # Isolated experts never see the new branches, so they have no predictions to keep.
        earlier = () if self._lear.isolate or not self._lear.mi_weight else known.values()
        self.earlier = nn.ModuleList(Expert.load(expert.read()) for expert in earlier)
        old = Expert.load(data.start.read()) if data.start else None
        labels = sorted({*(s.answers[0] for s in data.samples), *(old.labels if old else ())})
        self.expert = Expert(vit.width, self._lear.width, labels, vit.tap_width)
        self._classes = {label: index for index, label in enumerate(labels)}
        if ancestor := old or _nearest_expert(data, known):
            self.expert.inherit(ancestor)
        self.to(vit.device, vit.dtype).eval()  # No dropout: the frozen copies must be comparable.
        if self._lear.probe_start:
            self._fit_classifier(data, extending=old is not None)
        self.branches.requires_grad_(True)

    def compare_with(self, rows: Rows) -> None:
        """The step's rows that the next pass lacks, since the three losses are over all of them."""
        self._others = rows

    def forward(self, rows: Rows) -> Tensor:
        return torch.stack([*self.losses(rows).values()]).sum()

    def losses(self, rows: Rows) -> dict[str, Tensor]:
        """Each loss with its weight and sign, summed over these rows.

        Gradients flow only through these rows, so those of a step's passes add up to the gradient
        of the whole batch.
        """
        hidden, taps, classes = self._batch(rows)
        features = self.branches(hidden)
        logits = self.expert(*features, taps).float()
        losses = {"classes": nn.functional.cross_entropy(logits, classes, reduction="sum")}
        batch, others, self._others = (hidden, taps, *features), self._others, ()
        if others and (len(self.earlier) or self._lear.kl_weight or self._lear.hsic_weight):
            with torch.no_grad():
                hidden, taps = self._vit.batch(others)
                rest = hidden, taps, *self.branches(hidden)
            batch = tuple(map(torch.cat, zip(batch, rest, strict=True)))
        for name, loss in self._over_batch(*batch):
            # Its value is these rows' share, and its gradient that of all rows.
            losses[name] = loss * len(rows) + (loss - loss.detach()) * len(others)
        return losses

    def encode(self, samples: Sequence[Sample]) -> list[Encoded]:
        return encode_images(samples, self._vit, answers=True)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": list(self.expert.parameters()), "lr": self._train.learning_rate},
            {"params": list(self.branches.parameters()), "lr": self._lear.backbone_learning_rate},
        ]

    def export(self) -> dict[str, Files]:
        if self._lear.isolate:
            return {"expert": self.expert.dump() | dump_branches(self.branches)}
        return {"expert": self.expert.dump(), "shared": dump_branches(self.branches)}

    def _over_batch(
        self, hidden: Tensor, taps: Tensor, global_features: Tensor, local_features: Tensor
    ) -> Iterator[tuple[str, Tensor]]:
        lear = self._lear
        if len(self.earlier):
            frozen = self.frozen.global_top(hidden)
            agreements = [
                mutual_information(
                    expert(global_features, local_features, taps),
                    expert(frozen, local_features, taps),
                )
                for expert in self.earlier
            ]
            yield "mi", -lear.mi_weight * torch.stack(agreements).mean()
        if lear.kl_weight:
            yield "kl", lear.kl_weight * gaussian_kl(local_features, self.frozen.local_top(hidden))
        if lear.hsic_weight:
            yield "hsic", lear.hsic_weight * hsic(global_features, local_features)

    def _batch(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        classes = [self._classes[row["label"].numpy().tobytes().decode()] for row in rows]
        return *self._vit.batch(rows), torch.tensor(classes, device=self._vit.device)

    def _fit_classifier(self, data: TrainingData, *, extending: bool) -> None:
        """Start from a linear probe, so that a random head's gradients do not harm the branches.

        An extended expert keeps its standardisation, and its probe corrects the old classifier.
        """
        count, classifier = len(data.rows), self.expert.classifier
        chosen = torch.linspace(0, count - 1, min(count, _PROBE_ROWS)).round().long()
        inputs, targets = [], []
        with torch.no_grad():
            for part in chosen.split(self._train.batch_size):
                rows = tensors_of([data.rows.read(row) for row in part.tolist()], self)
                hidden, taps, classes = self._batch(rows)
                inputs.append(torch.cat([*self.branches(hidden), taps], 1))
                targets.append(classes)
            if not extending:
                self.expert.standardise(torch.cat(inputs))
                classifier.weight.zero_()
                classifier.bias.zero_()
            features = self.expert.joined(torch.cat(inputs))
            logits = classifier(features).float()
        weight, bias = fit_probe(
            features.float(),
            torch.cat(targets),
            logits,
            self._lear.probe_decay,
            centre=not extending,
        )
        classifier.weight.data += weight
        classifier.bias.data += bias


def _nearest_expert(data: TrainingData, others: Mapping[str, Weights]) -> Expert | None:
    """The expert of the domain that is most like these rows."""
    if not (data.previous and others):
        return None
    router = data.previous.router
    mean_cost = dict(zip(router.names, router.costs(data.features()).mean(0), strict=True))
    return Expert.load(others[min(others, key=mean_cost.__getitem__)].read())
