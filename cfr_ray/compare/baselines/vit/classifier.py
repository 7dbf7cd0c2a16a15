"""One classifier over the classes of all domains, to which a baseline adds layers and a loss."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from cfr_ray.compare.baselines.vit.rows import Encode, bytes_of
from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files
from cfr_ray.models.vit import Vit
from cfr_ray.training.trainable import TrainableModel

Rows = Sequence[Mapping[str, Tensor]]
_STAGE_FILE, _WEIGHTS_FILE, _KEPT_FILE = "stage.json", "weights.safetensors", "kept.safetensors"


@dataclass(frozen=True)
class Stage:
    classes: Sequence[Sequence[str]]
    """Of every domain, in learning order. Those of later domains are never predicted."""
    number: int

    @classmethod
    def of(cls, files: Files) -> "Stage":
        return cls(**json.loads(files[_STAGE_FILE]))

    @property
    def names(self) -> list[str]:
        return [name for domain in self.classes for name in domain]

    @property
    def first(self) -> int:
        """The position of the new domain's first class."""
        return sum(map(len, self.classes[: self.number]))

    @property
    def end(self) -> int:
        return self.first + len(self.classes[self.number])


class Classifier(nn.Module, TrainableModel):
    """A `TrainableModel`. The frozen ViT is no submodule, so it is neither saved nor sharded."""

    encoder: ClassVar[Encode]
    changes: ClassVar[Mapping[str, Any]]
    """To the settings that it trains under."""
    trains_once: ClassVar[bool] = False
    summarises: ClassVar[bool] = False

    def __init__(self, settings: Settings, vit: Vit, stage: Stage) -> None:
        super().__init__()
        self.settings, self.vit, self.stage = settings, vit, stage
        self.kept: dict[str, Tensor] = {}
        """What it carries from stage to stage beside its weights."""
        self._positions = {name.encode(): at for at, name in enumerate(stage.names)}

    @classmethod
    def load(cls, settings: Settings, vit: Vit, stage: Stage, files: Files | None) -> Self:
        model = cls(settings, vit, stage)
        if files:
            model.load_state_dict(safetensors.torch.load(files[_WEIGHTS_FILE]))
            kept = safetensors.torch.load(files[_KEPT_FILE])
            model.kept = {name: each.to(vit.device) for name, each in kept.items()}
        return model.to(vit.device, vit.dtype)

    def forward(self, rows: Rows) -> Tensor:
        """The loss, summed over the rows."""
        raise NotImplementedError

    def scores(self, rows: Rows) -> Tensor:
        """[rows, the classes so far]."""
        raise NotImplementedError

    def begin(self, replayed: Iterable[Rows]) -> None:
        """Before a stage's training, with no gradients."""

    def summarise(self, batches: Iterable[Rows]) -> None:
        """If it `summarises`: given the new domain's rows after training, with no gradients."""

    def classes(self, rows: Rows) -> Tensor:
        positions = [self._positions[bytes_of(row["label"])] for row in rows]
        return torch.tensor(positions, device=self.vit.device)

    def stacked(self, rows: Rows, key: str) -> Tensor:
        return torch.stack([row[key].to(self.vit.device, self.vit.dtype) for row in rows])

    def encode(self, samples: Sequence[Sample]) -> list[Encoded]:
        return type(self).encoder(samples, self.vit)

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return [{"params": trained, "lr": self.settings.train.learning_rate}]

    def export(self) -> dict[str, Files]:
        files = {_STAGE_FILE: json.dumps(asdict(self.stage)).encode()}
        for name, tensors in ((_WEIGHTS_FILE, self.state_dict()), (_KEPT_FILE, self.kept)):
            # Copies, since DeepSpeed makes all weights views of one buffer.
            copies = {
                k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in tensors.items()
            }
            files[name] = safetensors.torch.save(copies)
        return {"expert": files}
