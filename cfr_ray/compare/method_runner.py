"""Measuring one method of a `compare`: its learning rate, and then its figures on the test rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from cfr_ray.compare.baselines.base import Baseline
from cfr_ray.compare.baselines.table import Entry
from cfr_ray.compare.experiment import CachedExperiment
from cfr_ray.compare.experiment_answers import answer
from cfr_ray.compare.experiment_data import TEST, VALIDATION, ExperimentData
from cfr_ray.errors import DivergedError, TrainingError
from cfr_ray.evaluation.intervals import intervals
from cfr_ray.evaluation.record import Outcome, Score
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.registry.scoring import outcomes
from cfr_ray.results import MethodResult
from cfr_ray.routing.router import Router

Outcomes = dict[str, list[Outcome]]
"""By domain, at one stage."""


@dataclass
class MethodRunner:
    data: ExperimentData
    entries: Mapping[str, Entry]
    grid: Sequence[float]
    replay_rows: int
    scorers: Mapping[str, Scorer]
    _rates: dict[str, float] = field(default_factory=dict)

    def measure(self, method: str) -> MethodResult:
        entry, names = self.entries[method], list(self.data.domains)
        rate = self._rate(entry.rate_of or method) if entry.trains else self.grid[0]
        if not (baseline := self._build(method, rate)):
            raise self._diverged(method)
        stages = range(0 if baseline.staged else len(names) - 1, len(names))
        found = self._outcomes(baseline, TEST, stages)
        marks = [self._marks(stage) for stage in found]
        final = {name: Score.of(name, found[-1][name], self.scorers[name]) for name in names}
        return MethodResult(
            method=method,
            title=baseline.title,
            **intervals([(list(row)[-1] if baseline.staged else None, row) for row in marks]),
            strict={name: each.strict for name, each in final.items() if each.strict is not None},
            matrix=[[100 * row[n].mean() if n in row else None for n in names] for row in marks],
            routing=fmean(final[name].share(name) for name in names) if baseline.routes else None,
            training_seconds=baseline.seconds,
            stored_bytes=baseline.size,
            learning_rate=rate if entry.trains else None,
        )

    def _rate(self, method: str) -> float:
        """The best on the validation rows after the last stage. A tie goes to the agent's own."""
        if len(self.grid) == 1:
            return self.grid[0]
        if method not in self._rates:
            accuracies, own = {}, self.data.settings.train.learning_rate
            for rate in self.grid:
                if baseline := self._build(method, rate):
                    (found,) = self._outcomes(baseline, VALIDATION, [len(self.data.domains) - 1])
                    accuracies[rate] = fmean(row.mean() for row in self._marks(found).values())
            if not accuracies:
                raise self._diverged(method)
            by_distance = sorted(accuracies, key=lambda rate: abs(math.log(rate / own)))
            self._rates[method] = max(by_distance, key=lambda rate: round(accuracies[rate], 9))
            figures = ", ".join(f"{each:.1%} at {rate:g}" for rate, each in accuracies.items())
            self.data.context.progress.note(f"{method}: on validation rows, {figures}")
        return self._rates[method]

    def _build(self, method: str, rate: float) -> Baseline | None:
        """None if its training diverges."""
        try:
            experiment = CachedExperiment(self.data, self.replay_rows, method, rate)
            return self.entries[method].build(experiment)
        except DivergedError:
            self.data.context.progress.note(f"{method}: training diverged at {rate:g}")
            return None

    def _diverged(self, method: str) -> TrainingError:
        return TrainingError(
            f"{method}: training diverged at {' and '.join(f'{rate:g}' for rate in self.grid)}. "
            "Give --learning-rates a lower rate, or leave it out of --methods."
        )

    def _outcomes(self, baseline: Baseline, split: str, stages: Sequence[int]) -> list[Outcomes]:
        settings, names = self.data.settings, list(self.data.domains)
        expert_set = ExpertSet(
            0,
            Router((), settings.router, {}),
            baseline.experts,
            settings.generate.max_tokens,
            baseline.readout,
            baseline.fallback,
        )
        scored = {name: self.data.scored(name, split) for name in names}
        chosen = [
            {
                name: [*map(expert_set.checked, baseline.choose(stage, scored[name].held_out))]
                for name in names[: stage + 1]
            }
            for stage in stages
        ]
        for name, routes in (pair for stage in chosen for pair in stage.items()):
            scored[name].answers.want(expert_set, routes)
        answer(self.data, baseline, expert_set, list(scored.values()))
        return [
            {n: outcomes(scored[n].answers.record, expert_set, each) for n, each in stage.items()}
            for stage in chosen
        ]

    def _marks(self, found: Outcomes) -> dict[str, np.ndarray]:
        return {n: np.array([each.mark(self.scorers[n]) for each in found[n]]) for n in found}
