"""Trying a new expert on its validation rows."""

from typing import NamedTuple

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.rows import Rows
from cfr_ray.data.weights import Weights
from cfr_ray.evaluation.record import Outcome, Record, marks
from cfr_ray.evaluation.scorers import Scorer, best_match
from cfr_ray.extraction.leaves import spelled
from cfr_ray.heads.calibration import log_odds
from cfr_ray.heads.readout import Readout
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.routing.router import Route, Router
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.answer import TestSet, answer_lacking
from cfr_ray.stages.encoded_rows import EncodedRows


class Validated(NamedTuple):
    marks: np.ndarray
    """Each row's score."""
    evidence: np.ndarray
    """The log-odds that the expert gave its own answer."""
    field_marks: np.ndarray
    """For each leaf of the JSON answers, whether it is right."""
    field_evidence: np.ndarray


def validate(
    context: Context,
    settings: Settings,
    name: str,
    lora: Weights,
    readout: Readout,
    rows: Rows,
    encoded: EncodedRows,
) -> Validated:
    """`readout` has the LoRA's closed set or schema, if any."""
    alone = ExpertSet(
        0,
        Router((), settings.router, {}),
        {name: lora},
        settings.generate.max_tokens,
        {name: readout},
        longest_answers={name: int(encoded.index["targets"].max())},
    )
    record, scorer = Record.of({}, rows), Scorer.of(settings.data, name)
    test = TestSet(record, lambda: encoded)
    test.want(alone, [Route({name: 1.0}, {}, 0.0)] * len(rows))
    answer_lacking(context, settings, alone, [test], f"{name}: validating")
    answers = [answer for row in record.answers for answer in row.values()]
    texts = [readout.shown(answer.text) for answer in answers]
    found = [
        Outcome(None if text == OUT_OF_SCOPE else name, text, references, kind)
        for text, references, kind in zip(texts, record.references, record.kinds, strict=True)
    ]
    evidence, fields = [log_odds(each.log_chance or 0) for each in answers], []
    for answer, references in zip(answers, record.references, strict=True):
        if answer.fields and (match := best_match(answer.text, references)):
            fields += [(right, answer.fields[spelled(path)]) for path, right in match.given.items()]
    return Validated(
        np.array(marks(found, scorer)), np.array(evidence), *np.reshape(fields, (-1, 2)).T
    )
