"""A domain's readout: its head or its closed set of labels, and its calibration."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import safetensors.numpy

from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.weights import Files, Weights
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.head import Head, HeadKind, Prediction

_DESCRIPTION, _HEAD = "answering.json", "head.safetensors"


@dataclass(frozen=True, eq=False)
class Readout:
    head: Head | None = None
    """If it has one, the head answers."""
    choices: tuple[str, ...] = ()
    """All that its LoRA may say, where its answers are a closed set."""
    calibration: Calibration | None = None
    """Of the head if there is one, and else of the LoRA."""
    label_calibration: Calibration | None = None
    """Of each label by itself, where the head gives several, or of each field of a schema."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """From a choice to the answer that is given for it, after `relabel`."""
    schema: str | None = None
    """Where its LoRA's answers are JSON objects, the schema that it keeps to."""

    def __bool__(self) -> bool:
        """Whether it differs from that of a plain LoRA."""
        return bool(self.head or self.choices or self.schema or self.calibration)

    @property
    def labels(self) -> tuple[str, ...]:
        """All answers that it can give. Empty if it writes freely."""
        if self.head:
            return self.head.labels
        given = dict.fromkeys(map(self.shown, self.choices))
        return tuple(label for label in given if label != OUT_OF_SCOPE)

    def holding(self, expert: Weights) -> Weights:
        """The expert, held to its closed set or its schema."""
        return replace(expert, choices=self.choices, schema=self.schema)

    def shown(self, generated: str) -> str:
        return self.renamed.get(generated, generated)

    def confidence(self, evidence: float, top: float = 0.0) -> float | None:
        if math.isnan(evidence) or not self.calibration:
            return None
        return self.calibration.chance(evidence, top)

    def ranked(
        self, prediction: Prediction, confidence: float | None
    ) -> list[tuple[str, float | None]]:
        """The head's labels with their probabilities, the best first. None needs a confidence."""
        assert self.head is not None
        order = np.argsort(-prediction.margins, kind="stable")
        margins, count = prediction.margins[order], len(order)
        own = self.confidence(prediction.lead, prediction.top)
        chances: list[float | None] = [None] * count
        if confidence is not None and own and self.calibration:
            trust = confidence / own  # What the router's doubt leaves of each probability.
            if not self.head.kind.several:
                chances = [confidence, *(trust * _rivals(self.calibration, margins[1:], own))]
            elif self.label_calibration:
                chances = [trust * self.label_calibration.chance(each) for each in margins]
        pairs = zip((self.head.answers[at] for at in order), chances, strict=True)
        return [(label, chance) for label, chance in pairs if label != OUT_OF_SCOPE]

    def dump(self) -> Files:
        described = {
            "head": self.head.answers if self.head else None,
            "kind": self.head.kind._asdict() if self.head else {},
            "choices": self.choices,
            "calibration": self.calibration,
            "label_calibration": self.label_calibration,
            "renamed": self.renamed,
            "schema": self.schema,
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
            arrays, kind = safetensors.numpy.load(files[_HEAD]), described.get("kind", {})
            head = Head(tuple(answers), arrays["weights"], arrays["biases"], HeadKind(**kind))
        of_answer, of_label = (
            Calibration(*fitted) if (fitted := described.get(key)) else None
            for key in ("calibration", "label_calibration")
        )
        renamed, schema = described.get("renamed", {}), described.get("schema")
        return cls(head, tuple(described["choices"]), of_answer, of_label, renamed, schema)


def _rivals(calibration: Calibration, margins: np.ndarray, best: float) -> np.ndarray:
    """The other labels' probabilities. What they and `best` leave of 1 is the chance of none."""
    chances = best * np.exp(calibration.slope * margins.clip(-1e9))
    return np.asarray(chances * min(1.0, (1 - best) / max(chances.sum(), 1e-300)))
