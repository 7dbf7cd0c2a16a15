"""What is kept of a test set: features, references and answers. No image, and no question."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import safetensors.numpy
from pydantic import BaseModel

from cfr_ray.evaluation.scorers import exact_match
from cfr_ray.method import Files, Mix, Weights
from cfr_ray.routing.moments import Features


def answerer(mix: Mix, shared: Weights | None) -> str:
    """Name the weights behind an answer, so that it is never computed twice."""
    experts = "+".join(f"{expert.checksum[:16]}*{share:.3f}" for expert, share in mix) or "base"
    return f"{experts}@{shared.checksum[:16]}" if shared else experts


@dataclass
class Record:
    features: Features
    references: list[list[str]]
    answers: list[dict[str, str]]
    """Per row, by `answerer`."""

    def dump_features(self) -> Files:
        return {"features.safetensors": safetensors.numpy.save(self.features)}

    def dump_answers(self) -> Files:
        rows = {"references": self.references, "answers": self.answers}
        return {"answers.json": json.dumps(rows, sort_keys=True).encode()}

    @classmethod
    def load(cls, features: Mapping[str, bytes], answers: Mapping[str, bytes]) -> "Record":
        arrays = safetensors.numpy.load(features["features.safetensors"])
        return cls(arrays, **json.loads(answers["answers.json"]))


@dataclass(frozen=True)
class Outcome:
    """One test row under one release."""

    expert: str | None
    answer: str | None
    """None if that expert never answered it, and the test file is out of reach."""
    references: Sequence[str]


class Score(BaseModel, frozen=True):
    """One domain under one release."""

    rows: int
    accuracy: float | None
    """In percent. None if no row could be scored at all."""
    routing: float
    unanswered: int
    """Rows that count as wrong because their new expert could not be asked."""
    traffic: dict[str, int]
    """Where its rows go. The plain backbone is `base`."""

    @classmethod
    def of(cls, domain: str, outcomes: Sequence[Outcome]) -> "Score":
        right = [exact_match(o.answer, o.references) for o in outcomes if o.answer is not None]
        traffic = Counter(outcome.expert or "base" for outcome in outcomes)
        return cls(
            rows=len(outcomes),
            accuracy=100 * sum(right) / len(outcomes) if right else None,
            routing=100 * traffic[domain] / len(outcomes),
            unanswered=len(outcomes) - len(right),
            traffic=dict(traffic.most_common()),
        )
