"""Trying a new expert on its validation rows."""

from collections.abc import Callable

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.rows import Rows
from cfr_ray.data.weights import Weights
from cfr_ray.evaluation.record import Record
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.heads.calibration import log_odds
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.routing.router import Route, Router
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.answer import TestSet, answer_lacking
from cfr_ray.stages.encoded_rows import EncodedRows


def validate(
    context: Context,
    settings: Settings,
    name: str,
    expert: Weights,
    rows: Rows,
    encoded: EncodedRows,
    shown: Callable[[str], str] = str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's score, and the log-odds that the expert gave its own answer.

    `shown` turns what the expert generates into what a user gets.
    """
    alone = ExpertSet(
        0,
        Router((), settings.router, {}),
        {name: expert},
        settings.generate.max_tokens,
        longest_answers={name: int(encoded.index["targets"].max())},
    )
    record, scorer = Record.of({}, rows), Scorer.of(settings.data)
    test = TestSet(record, lambda: encoded)
    test.want(alone, [Route({name: 1.0}, {}, 0.0)] * len(rows))
    answer_lacking(context, settings, alone, [test], f"{name}: validating")
    answers = [answer for row in record.answers for answer in row.values()]
    marks = map(scorer, (shown(each.text) for each in answers), record.references, record.kinds)
    return np.array([*marks]), np.array([log_odds(each.log_chance or 0) for each in answers])
