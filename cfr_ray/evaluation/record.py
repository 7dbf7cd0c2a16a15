"""What is kept of a test set: features, names, references and answers. No image or question."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from cfr_ray.data.call_text import calls_in
from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Files, Mix
from cfr_ray.evaluation.fields import field_accuracies
from cfr_ray.evaluation.scorers import Scorer, best_match, row_kind
from cfr_ray.evaluation.verdicts import Pair, Ruling, Verdicts, judge_in_use
from cfr_ray.routing.moments import Features

RECORD_FILE, _FEATURES_FILE = "record.json", "features.safetensors"


def answerer(mix: Mix) -> str:
    """Name the weights behind an answer, so that it is never computed twice."""
    experts = "+".join(f"{expert.checksum[:16]}*{share:.3f}" for expert, share in mix) or "base"
    if choices := [expert.choices for expert, _ in mix if expert.choices]:
        experts += f"/{hashlib.sha256(json.dumps(choices).encode()).hexdigest()[:8]}"
    if mix and (schema := mix[0][0].schema):
        experts += f"/{hashlib.sha256(schema.encode()).hexdigest()[:8]}"
    shared = mix[0][0].shared if mix else None
    return f"{experts}@{shared.checksum[:16]}" if shared else experts


class StoredAnswer(NamedTuple):
    text: str
    tokens: int
    cut: bool
    """Whether it reached a limit: its `max_tokens`, or the end of the model's context."""
    log_chance: float | None = None
    out_of_context: bool = False
    """Whether it was the context that cut it, so that a higher `max_tokens` changes nothing."""
    fields: Mapping[str, float] = {}
    """For a JSON answer: by path, the evidence for each leaf."""

    def holds_under(self, max_tokens: int) -> bool:
        """Whether greedy decoding under this limit gives the same text."""
        if self.cut and not self.out_of_context:
            return self.tokens == max_tokens
        return self.tokens <= max_tokens


class RowName(NamedTuple):
    """What a person finds a row by."""

    id: str | int
    place: str
    images: Sequence[str] = ()

    @classmethod
    def of(cls, sample: Sample) -> "RowName":
        return cls(sample.id, sample.place, [picture.name for picture in sample.images])


@dataclass
class Record:
    features: Features
    references: list[list[str]]
    answers: list[dict[str, StoredAnswer]]
    """Per row, by `answerer`."""
    kinds: list[str]
    """Per row, its `row_kind`."""
    names: list[RowName]
    verdicts: Verdicts = field(default_factory=dict)
    """Those of the scorer `judge`."""

    @classmethod
    def of(cls, features: Features, rows: Rows) -> "Record":
        references = [list(sample.answers) for sample in rows]
        kinds, names = [*map(row_kind, rows)], [*map(RowName.of, rows)]
        return cls(features, references, [{} for _ in references], kinds, names)

    def stored(self, row: int, mix: Mix, max_tokens: int) -> StoredAnswer | None:
        stored = self.answers[row].get(answerer(mix))
        return stored if stored and stored.holds_under(max_tokens) else None

    def take(self, rows: np.ndarray) -> "Record":
        lists = self.references, self.answers, self.kinds, self.names
        taken: list[Any] = [[each[row] for row in rows] for each in lists]
        taken.append(dict(self.verdicts))
        return Record({view: each[rows] for view, each in self.features.items()}, *taken)

    def keep_verdicts_on(self, outcomes: Sequence["Outcome"], scorer: Scorer) -> None:
        """Drop the verdicts on answers that are no longer given, such as a purged expert's."""
        keys = {pair.key for each in outcomes for pair in (each.withheld or each).pairs(scorer)}
        self.verdicts = {key: each for key, each in self.verdicts.items() if key in keys}

    def row(self, number: int) -> Features:
        return {view: rows[number : number + 1] for view, rows in self.features.items()}

    def dump_features(self) -> Files:
        return {_FEATURES_FILE: safetensors.numpy.save(self.features)}

    def dump_answers(self) -> Files:
        fields = {name: value for name, value in vars(self).items() if name != "features"}
        if not self.verdicts:
            del fields["verdicts"]
        return {RECORD_FILE: json.dumps(fields, sort_keys=True).encode()}

    @classmethod
    def load(cls, features: Mapping[str, bytes], answers: Mapping[str, bytes]) -> "Record":
        fields = json.loads(answers[RECORD_FILE])
        return cls(
            safetensors.numpy.load(features[_FEATURES_FILE]),
            fields["references"],
            [{key: StoredAnswer(*each) for key, each in row.items()} for row in fields["answers"]],
            fields["kinds"],
            [RowName(*name) for name in fields["names"]],
            {key: Ruling(*each) for key, each in fields.get("verdicts", {}).items()},
        )


@dataclass(frozen=True)
class Outcome:
    """One test row under one release."""

    expert: str | None
    answer: str | None
    """None if that expert never answered it, and the test file is out of reach."""
    references: Sequence[str]
    kind: str = ""
    nearest: str | None = None
    """Where the row would have gone, if it was turned away."""
    confidence: float | None = None
    cut: bool = False
    withheld: "Outcome | None" = None
    """The answer that was refused for its low confidence."""
    fields: Mapping[str, float | None] = field(default_factory=dict)
    """For a JSON answer: by path, each leaf's confidence."""
    is_refusal: bool = False
    verdicts: Verdicts = field(default_factory=dict, compare=False, repr=False)
    """Those of its record."""

    @property
    def is_out_of_scope(self) -> bool:
        return self.references[0] == OUT_OF_SCOPE

    @property
    def finish_reason(self) -> str | None:
        return None if self.answer is None else "length" if self.cut else "stop"

    def mark(self, scorer: Scorer) -> float:
        return marks([self], scorer)[0]

    def mark_by_rule(self, scorer: Scorer) -> float:
        if self.is_out_of_scope:
            return float(self.expert is None)
        return 0.0 if self.answer is None else scorer(self.answer, self.references, self.kind)

    def pairs(self, scorer: Scorer) -> list[Pair]:
        """Return what only the judge can decide: not a refusal, a tool call or an exact match."""
        if not (scorer.asks_judge and self.answer and self.answer.strip()):
            return []
        if self.is_refusal or self.is_out_of_scope or self.mark_by_rule(scorer):
            return []
        expert = self.expert or self.nearest
        return [
            Pair(self.answer, reference, scorer.domains, expert, self.verdicts)
            for reference in self.references
            if not calls_in(reference)
        ]


def marks(outcomes: Sequence[Outcome], scorer: Scorer) -> list[float]:
    """Return each row's score. The judge gets all of its pairs at once, to ask side by side."""
    found = [outcome.mark_by_rule(scorer) for outcome in outcomes]
    pairs = [(row, pair) for row, each in enumerate(outcomes) for pair in each.pairs(scorer)]
    verdicts = judge_in_use().decide([pair for _, pair in pairs]) if scorer.asks_judge else []
    for (row, _), is_right in zip(pairs, verdicts, strict=True):
        found[row] = max(found[row], float(is_right))
    return found


class HeldOut(BaseModel, frozen=True):
    """An expert on training rows that it had not seen. The figures are in percent."""

    rows: int
    accuracy: float
    commonest: float | None
    """The accuracy of always giving the commonest answer, as `commonest_accuracy` has it."""
    is_current: bool = True
    """False once corrections have changed the expert that was measured."""


def commonest_accuracy(references: Sequence[Sequence[str]], scorer: Scorer) -> float | None:
    """The percent that always giving the commonest of these rows' answers would get right.

    None where that is no baseline, since no answer repeats or all are the same.
    """
    counts = Counter(each[0] for each in references if each[0] != OUT_OF_SCOPE)
    if not counts:
        return None
    answer, count = counts.most_common(1)[0]
    accuracy = 100 * fmean(scorer(answer, each) for each in references)
    return accuracy if count > 1 and accuracy < 100 else None


class Score(BaseModel, frozen=True):
    """One domain under one release."""

    rows: int
    accuracy: float | None
    """In percent. None if no row could be scored at all."""
    routing: float
    """The percent of in-scope rows for which its own expert has the top score."""
    unanswered: int
    """Rows that count as wrong because their new expert could not be asked."""
    traffic: dict[str, int]
    """Where its rows go. Those that are turned away count as `base`."""
    strict: float | None = None
    """The accuracy by exact match, where the scorer is a loose one."""
    commonest: float | None = None
    """The accuracy of always giving the commonest answer, as `commonest_accuracy` has it."""
    cut: int = 0
    """Rows whose answer was cut at its token limit."""
    in_scope: float | None = None
    """The accuracy on the rows that should be answered, if others should be refused."""
    refused: float | None = None
    """The percent of those others that are turned away."""
    unlimited: float | None = None
    """The accuracy if `router.min_confidence` refused nothing, where it refuses some rows."""
    fields: dict[str, float] = {}
    """Under the scorer `fields`, each field's accuracy."""
    wholly_right: float | None = None
    """Under that scorer, the percent of rows that have every field right."""

    def share(self, expert: str) -> float:
        """The percent of its rows that this expert answers."""
        return 100 * self.traffic.get(expert, 0) / self.rows

    @classmethod
    def of(cls, domain: str, outcomes: Sequence[Outcome], scorer: Scorer) -> "Score":
        unanswered = sum(outcome.answer is None for outcome in outcomes)
        traffic = Counter(outcome.expert or "base" for outcome in outcomes)

        def accuracy(rows: Sequence[Outcome], by: Scorer = scorer) -> float | None:
            is_scored = rows and unanswered < len(outcomes)
            return 100 * sum(marks(rows, by)) / len(rows) if is_scored else None

        own = [outcome for outcome in outcomes if not outcome.is_out_of_scope]
        strangers = [outcome for outcome in outcomes if outcome.is_out_of_scope]
        by_field = scorer.name == "fields"
        matches = (best_match(each.answer or "", each.references) for each in own if by_field)
        is_limited = any(outcome.withheld for outcome in outcomes)
        return cls(
            rows=len(outcomes),
            accuracy=accuracy(outcomes),
            routing=100 * fmean([(o.expert or o.nearest) == domain for o in own] or [1]),
            in_scope=accuracy(own) if strangers else None,
            refused=accuracy(strangers),
            unlimited=accuracy([o.withheld or o for o in outcomes]) if is_limited else None,
            fields=field_accuracies(filter(None, matches)),
            wholly_right=100 * fmean(o.mark(scorer) == 1 for o in outcomes) if by_field else None,
            unanswered=unanswered,
            traffic=dict(traffic.most_common()),
            strict=accuracy(outcomes, Scorer()) if scorer.is_loose or scorer.asks_judge else None,
            commonest=commonest_accuracy([outcome.references for outcome in outcomes], scorer),
            cut=sum(outcome.cut for outcome in outcomes),
        )
