"""Trying a new expert on its validation rows."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.data.sample import Sample
from cfr_ray.data.weights import Weights
from cfr_ray.evaluation.scorers import Scorer, row_kind
from cfr_ray.heads.calibration import log_odds
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.inference.request import Request
from cfr_ray.routing.router import Route, Router
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.stages.encoded_rows import EncodedRows
from cfr_ray.stages.reduce import chunks

_ROWS_PER_UNIT = 64


@dataclass(frozen=True)
class _Answer:
    expert_set: Location
    first: int
    rows: EncodedRows

    def run(self, model: LoadedModel) -> tuple[int, list[tuple[str, float]]]:
        expert_set, route = cache.load(self.expert_set), Route({"new": 1.0}, {}, 0.0)
        rows = map(self.rows.read, range(len(self.rows)))
        requests = [Request(row, expert_set, route=route) for row in rows]
        model.engine.run(requests)
        made = (request.generation for request in requests)
        return self.first, [(each.text.strip(), each.log_chance) for each in made if each]


def validate(
    context: Context,
    settings: Settings,
    title: str,
    expert: Weights,
    rows: EncodedRows,
    samples: Sequence[Sample],
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's mark, and the evidence that the expert had for its answer."""
    alone = ExpertSet(
        0,
        Router((), settings.router, {}),
        {"new": expert},
        settings.generate.max_tokens,
        longest_answers={"new": int(rows.index["targets"].max())},
    )
    file = cache.save(context.scratch / os.urandom(8).hex(), alone)
    parts = chunks(range(len(rows)), _ROWS_PER_UNIT)
    work = [_Answer(file, part[0], rows.take(part)) for part in parts]
    found: dict[int, tuple[str, float]] = {}
    with context.progress.stage(f"{title}: validating", len(rows)) as advance:
        for first, answers in context.executor.stream(settings, work):
            found |= dict(enumerate(answers, first))
            advance(len(answers))
    scorer = Scorer(settings.data.scorer, settings.data.tolerance)
    marks = [scorer(found[at][0], each.answers, row_kind(each)) for at, each in enumerate(samples)]
    return np.array(marks), np.array([log_odds(found[at][1]) for at in range(len(rows))])
