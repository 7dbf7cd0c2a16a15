"""A domain's light expert, and how LEAR's weights are stored."""

import json
from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor, nn

from cfr_ray.method import Files

_EXPERT_FILE, _LABELS_FILE = "expert.safetensors", "labels.json"
_BRANCHES_FILE = "branches.safetensors"


class Expert(nn.Module):
    """A transform on the local features, and a classifier on both branches joined."""

    def __init__(self, features: int, width: int, labels: Sequence[str]) -> None:
        super().__init__()
        self.labels = list(labels)
        self.transform = nn.Linear(features, width)
        self.classifier = nn.Linear(features + width, len(labels))
        # A domain's images differ little beside what they share, so features are standardised.
        self.centre, self.spread = nn.Buffer(torch.zeros(2, features)), nn.Buffer(torch.ones(2, 1))

    def standardise(self, global_features: Tensor, local_features: Tensor) -> None:
        features = torch.stack([global_features, local_features]).float()
        self.centre.copy_(features.mean(1))
        self.spread.copy_(features.var(1, correction=0).mean(1, keepdim=True).sqrt() + 1e-3)

    def joined(self, global_features: Tensor, local_features: Tensor) -> Tensor:
        features = torch.stack([global_features, local_features], 1)
        features = (features - self.centre) / self.spread
        return torch.cat([features[:, 0], self.transform(features[:, 1]).relu()], 1)

    def forward(self, global_features: Tensor, local_features: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.joined(global_features, local_features))
        return logits

    def inherit(self, other: "Expert") -> None:
        """Take over the transform, and what the classifier knows of the classes in common."""
        self.transform.load_state_dict(other.transform.state_dict())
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
        expert = cls(features, width, json.loads(files[_LABELS_FILE]))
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
