"""`evaluate NAME=DATA`: new test files against a release. Nothing is stored."""

import os
from collections.abc import Sequence
from copy import copy
from functools import partial

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.data.checking import Checker
from cfr_ray.data.rows import Rows
from cfr_ray.errors import DataError
from cfr_ray.evaluation.record import Record, Score
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release, Stage
from cfr_ray.registry.scoring import outcomes, scorer_of
from cfr_ray.registry.summaries import summarise
from cfr_ray.results import Evaluation
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.answer import TestSet, answer_lacking
from cfr_ray.stages.encode import encode
from cfr_ray.stages.read import reader
from cfr_ray.workflows.preflight import LearnFlags, locate


def evaluate_files(
    home: Home,
    release: Release,
    arguments: Sequence[str | os.PathLike[str]],
    requested: RequestedSettings,
    executor: Executor,
    progress: Progress,
) -> Evaluation:
    settings = release.with_settings(requested).manifest.settings
    located = locate(arguments, LearnFlags())
    requested.refuse_other_domains(located)
    expert_set, problems, tests, routes = release.expert_set(), [], {}, {}
    rows: dict[str, Rows] = {}
    scorers: dict[str, Scorer] = {}
    with Cache(home, "", settings).scratch() as scratch:
        context = Context(executor, scratch, progress)
        for name, files in located.items():
            data = requested.for_domain(settings, name).reading
            known, own = release.manifest.domain(name), Scorer(data.scorer, data.tolerance)
            scorers[name] = scorer_of(known, requested) if known and known.tests else own
            with progress.stage(f"{name}: checking") as advance:
                checker = Checker(data, reader(context, settings), advance)
                rows[name] = checker.rows(files.test or files.train)
            empty = [] if len(rows[name]) else [f"{files.location}: has no rows."]
            problems += checker.problems.texts() or empty
        if problems:
            raise DataError("\n".join(problems))

        splits = encode(context, settings, "Encoding", [(each, False) for each in rows.values()])
        for name, split in zip(rows, splits, strict=True):
            record = Record.of(split.features(), rows[name])
            tests[name] = TestSet(record, partial(copy, split.rows))
            routes[name] = expert_set.router.route(tests[name].record.features)
            tests[name].want(expert_set, routes[name])
        answer_lacking(context, settings, expert_set, list(tests.values()))
    scores = {
        name: Score.of(name, outcomes(test.record, expert_set, routes[name]), scorers[name])
        for name, test in tests.items()
    }
    accuracy = {name: score.accuracy for name, score in scores.items()}
    stage = Stage(release=release.number, learned=None, accuracy=accuracy)
    return summarise(release.number, [stage], scores)
