"""`evaluate NAME=DATA`: new test files against a release. Nothing is stored."""

import os
from collections.abc import Sequence
from copy import copy
from functools import partial

from cfr_ray.cluster import ray_session
from cfr_ray.configuration import Choices
from cfr_ray.data.checking import Checker
from cfr_ray.data.rows import Rows
from cfr_ray.errors import DataError
from cfr_ray.evaluation.record import Record, Score
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.method import load_method
from cfr_ray.pipeline.answering import TestSet, answer_lacking
from cfr_ray.pipeline.cache import Cache
from cfr_ray.pipeline.encode import Encoder
from cfr_ray.pipeline.preflight import Options, locate
from cfr_ray.progress import Progress
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release, Stage
from cfr_ray.registry.scoring import outcomes, scorer_of
from cfr_ray.registry.summaries import summarise
from cfr_ray.results import Evaluation


def evaluate_files(
    home: Home,
    release: Release,
    arguments: Sequence[str | os.PathLike[str]],
    choices: Choices,
    progress: Progress,
) -> Evaluation:
    settings, located = (
        release.with_settings(choices).manifest.settings,
        locate(arguments, Options()),
    )
    choices.refuse_other_domains(located)
    method, problems = load_method(settings), []
    rows: dict[str, Rows] = {}
    scorers: dict[str, Scorer] = {}
    for name, files in located.items():
        data, known = choices.for_domain(settings, name).reading, release.manifest.domain(name)
        own = Scorer(data.scorer, data.tolerance)
        scorers[name] = scorer_of(known, choices) if known and known.tests else own
        with progress.stage(f"{name}: checking") as advance:
            checker = Checker(data, method.inspect, advance)
            rows[name] = checker.rows(files.test or files.train)
        empty = [] if len(rows[name]) else [f"{files.location}: has no rows."]
        problems += checker.problems.texts() or empty
    if problems:
        raise DataError("\n".join(problems))

    knowledge, tests, routes = release.knowledge(), {}, {}
    with ray_session(), Cache(home, "", settings).scratch() as scratch:
        encoder = Encoder(settings, method, scratch, progress)
        splits = encoder.encode("Encoding", [(each, False) for each in rows.values()])
        for name, split in zip(rows, splits, strict=True):
            record = Record.of(split.features(), rows[name])
            tests[name] = TestSet(record, partial(copy, split.rows))
            routes[name] = knowledge.router.route(tests[name].record.features)
            tests[name].want(knowledge, routes[name])
        answer_lacking(settings, knowledge, list(tests.values()), scratch, progress)
    scores = {
        name: Score.of(name, outcomes(test.record, knowledge, routes[name]), scorers[name])
        for name, test in tests.items()
    }
    accuracy = {name: score.accuracy for name, score in scores.items()}
    stage = Stage(release=release.number, learned=None, accuracy=accuracy)
    return summarise(release.number, [stage], scores)
