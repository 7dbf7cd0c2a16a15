"""A domain's light expert, and how LEAR's weights are stored."""

import json
from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor, nn

from cfr_ray.data.weights import Files

_EXPERT_FILE, _LABELS_FILE = "expert.safetensors", "labels.json"
_BRANCHES_FILE = "branches.safetensors"


class Expert(nn.Module):
    """A transform on the local features, and a classifier on both branches joined."""

    def __init__(self, features: int, width: int, labels: Sequence[str], taps: int = 0) -> None:
        super().__init__()
        self.labels, self._sizes = list(labels), [features, features, taps]
        self.transform = nn.Linear(features, width)
        self.classifier = nn.Linear(features + width + taps, len(labels))
        # A domain's images differ little beside what they share, so features are standardised.
        self.centre = nn.Buffer(torch.zeros(sum(self._sizes)))
        self.spread = nn.Buffer(torch.ones(sum(self._sizes)))

    def standardise(self, *features: Tensor) -> None:
        spread, centre = torch.std_mean(torch.cat(features, 1).float(), 0, correction=0)
        self.centre.copy_(centre)
        self.spread.copy_(spread + spread.mean() / 10 + 1e-3)

    def joined(self, *features: Tensor) -> Tensor:
        standard = (torch.cat(features, 1) - self.centre) / self.spread
        global_features, local_features, taps = standard.split(self._sizes, 1)
        return torch.cat([global_features, self.transform(local_features).relu(), taps], 1)

    def forward(self, global_features: Tensor, local_features: Tensor, taps: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.joined(global_features, local_features, taps))
        return logits

    def inherit(self, other: "Expert") -> None:
        """Take over the transform, and what the classifier knows of the classes in common."""
        self.transform.load_state_dict(other.transform.state_dict())
        self.centre.copy_(other.centre)
        self.spread.copy_(other.spread)
        known = {label: row for row, label in enumerate(other.labels)}
        for row, label in enumerate(self.labels):
            if label in known:
                self.classifier.weight.data[row] = other.classifier.weight[known[label]]
                self.classifier.bias.data[row] = other.classifier.bias[known[label]]

    def dump(self) -> Files:
        return {_EXPERT_FILE: _dump(self), _LABELS_FILE: json.dumps(self.labels).encode()}

    @classmethod
    def load(cls, files: Files) -> "Expert":
        state = safetensors.torch.load(files[_EXPERT_FILE])
        width, features = state["transform.weight"].shape
        taps = len(state["centre"]) - 2 * features
        expert = cls(features, width, json.loads(files[_LABELS_FILE]), taps)
        expert.load_state_dict(state)
        return expert.requires_grad_(False)


def dump_branches(branches: nn.Module) -> Files:
    return {_BRANCHES_FILE: _dump(branches)}


def holds_branches(files: Files) -> bool:
    return _BRANCHES_FILE in files


def load_branches(branches: nn.Module, files: Files) -> None:
    branches.load_state_dict(safetensors.torch.load(files[_BRANCHES_FILE]))


def _dump(module: nn.Module) -> bytes:
    # A clone, since DeepSpeed makes all weights views of one buffer.
    return safetensors.torch.save({k: v.cpu().clone() for k, v in module.state_dict().items()})
