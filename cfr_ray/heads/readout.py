"""A domain's readout: its head or its closed set of labels, and its calibration."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from cfr_ray.data.weights import Files
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.head import Head

_DESCRIPTION, _HEAD = "answering.json", "head.safetensors"


@dataclass(frozen=True, eq=False)
class Readout:
    head: Head | None = None
    """If it has one, the head answers."""
    choices: tuple[str, ...] = ()
    """All that its LoRA may say, where its answers are a closed set."""
    calibration: Calibration | None = None
    """Of the head if there is one, and else of the LoRA."""

    def __bool__(self) -> bool:
        """Whether it differs from that of a plain LoRA."""
        return bool(self.head or self.choices or self.calibration)

    @property
    def labels(self) -> tuple[str, ...]:
        """All answers that it can give. Empty if it writes freely."""
        return self.head.answers if self.head else self.choices

    def confidence(self, evidence: float) -> float | None:
        if math.isnan(evidence):
            return None
        return self.calibration.chance(evidence) if self.calibration else None

    def dump(self) -> Files:
        described = {
            "head": self.head.answers if self.head else None,
            "choices": self.choices,
            "calibration": self.calibration,
        }
        files = {_DESCRIPTION: json.dumps(described, indent=1).encode()}
        if head := self.head:
            arrays = {"weights": np.ascontiguousarray(head.weights), "biases": head.biases}
            files[_HEAD] = safetensors.numpy.save(arrays)
        return files

    @classmethod
    def load(cls, files: Mapping[str, bytes]) -> "Readout":
        described, head = json.loads(files[_DESCRIPTION]), None
        if answers := described["head"]:
            arrays = safetensors.numpy.load(files[_HEAD])
            head = Head(tuple(answers), arrays["weights"], arrays["biases"])
        calibration = Calibration(*described["calibration"]) if described["calibration"] else None
        return cls(head, tuple(described["choices"]), calibration)
