"""From data to the paper's Table 1. No release is made, and no alias moves."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from cfr_ray.cluster import ray_session
from cfr_ray.configuration import Choices
from cfr_ray.engine import Knowledge
from cfr_ray.errors import InputError
from cfr_ray.evaluation.intervals import Marks, intervals
from cfr_ray.evaluation.record import Score
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.pipeline.answering import TestSet, answer_lacking
from cfr_ray.pipeline.compare.contenders import Contender, Contenders
from cfr_ray.pipeline.compare.parts import Parts
from cfr_ray.pipeline.compare.prompted import MAX_EXPERTS
from cfr_ray.pipeline.learner import Learner
from cfr_ray.pipeline.locks import changing, exclusive
from cfr_ray.pipeline.preflight import CheckedDomain, Options, locate
from cfr_ray.progress import Progress
from cfr_ray.registry.comparisons import find_comparison, log_comparison
from cfr_ray.registry.scoring import outcomes, scorer_of
from cfr_ray.registry.store import Registry
from cfr_ray.results import Comparison, MethodResult
from cfr_ray.routing.router import Route, Router
from cfr_ray.workers import Workers

Stages = list[dict[str, list[Route]]]


def compare(
    registry: Registry,
    arguments: Sequence[str | os.PathLike[str]],
    choices: Choices,
    options: Options,
    replay_rows: int,
    progress: Progress,
) -> Comparison:
    located = locate(arguments, options)
    if not 2 <= len(located) <= MAX_EXPERTS or replay_rows < 1:
        raise InputError(f"compare takes 2 to {MAX_EXPERTS} domains, and 1 replay row or more.")
    learner = Learner(registry, choices, options, progress)
    if learner.method.classifies:
        raise InputError("compare is for method cf-router. For LEAR, see docs/results.md#lear.")
    domains, _ = learner.check(located)
    if untested := [domain.name for domain in domains if not len(domain.test)]:
        raise InputError(f"{', '.join(untested)}: no test rows. Add some, or set data.holdout.")
    descriptions, scorers = _as_learned(domains, learner)
    settings = learner.settings
    same = [(d.name, d.fingerprint, d.test.checksum) for d in domains], descriptions, scorers
    recipe = settings.backbone, settings.router, settings.generate.max_tokens, replay_rows
    key = hashlib.sha256(repr((same, recipe)).encode()).hexdigest()[:16]

    with exclusive(registry.home, f"compare-{registry.agent}"):
        if done := find_comparison(registry, key):
            return done
        folder = learner.cache.comparison(key)
        with ray_session(), learner.cache.scratch() as scratch:
            Workers.for_training(settings)
            parts = Parts(
                settings, learner.method, domains, learner.start, folder, scratch, progress
            )
            methods = _run(parts, descriptions, scorers, replay_rows)
        comparison = Comparison(domains=list(located), methods=methods)
        with changing(registry):
            log_comparison(registry, key, comparison, settings)
        folder.delete_folder()
    return comparison


def _as_learned(
    domains: Sequence[CheckedDomain], learner: Learner
) -> tuple[list[str], dict[str, Scorer]]:
    """Each domain's description and scorer: this call's, else those that it was learned with."""
    descriptions, scorers = [], {}
    for domain in domains:
        data = domain.settings.data
        known = learner.start and learner.start.manifest.domain(domain.name)
        if not (description := data.description or (known and known.description)):
            learner.progress.note(
                f"Warning: the prompted router knows {domain.name} by its name alone. Describe it "
                f"with --set domains.{domain.name}.data.description=TEXT."
            )
        descriptions.append(description or domain.name)
        own = Scorer(data.scorer, data.tolerance)
        scorers[domain.name] = scorer_of(known, learner.choices) if known and known.tests else own
    return descriptions, scorers


def _run(
    parts: Parts, descriptions: list[str], scorers: Mapping[str, Scorer], replay_rows: int
) -> list[MethodResult]:
    tests = {domain.name: parts.test_set(domain) for domain in parts.domains}
    contenders, names = Contenders(parts, tests, replay_rows), list(tests)
    knowledge = Knowledge(0, Router((), parts.settings.router, {}), contenders.experts)
    chosen: list[tuple[Contender, Stages]] = []
    for contender in contenders.all(descriptions):
        numbers = range(0 if contender.staged else len(names) - 1, len(names))
        stages = [{name: contender.choose(n, name) for name in names[: n + 1]} for n in numbers]
        chosen.append((contender, stages))
        for name, routes in (pair for stage in stages for pair in stage.items()):
            tests[name].want(knowledge, routes)
    answer_lacking(parts.settings, knowledge, list(tests.values()), parts.scratch, parts.progress)
    return [_result(contender, stages, tests, knowledge, scorers) for contender, stages in chosen]


def _result(
    contender: Contender,
    stages: Stages,
    tests: Mapping[str, TestSet],
    knowledge: Knowledge,
    scorers: Mapping[str, Scorer],
) -> MethodResult:
    marks: list[tuple[str | None, Marks]] = []
    for stage in stages:
        found = {name: outcomes(tests[name].record, knowledge, stage[name]) for name in stage}
        row = {name: np.array([o.mark(scorers[name]) for o in found[name]]) for name in stage}
        marks.append((list(stage)[-1] if contender.staged else None, row))
    final = {name: Score.of(name, found[name], scorers[name]) for name in tests}
    return MethodResult(
        method=contender.name,
        title=contender.title,
        **intervals(marks),
        strict={name: score.strict for name, score in final.items() if score.strict is not None},
        matrix=[[100 * row[n].mean() if n in row else None for n in tests] for _, row in marks],
        routing=fmean(final[name].share(name) for name in final) if contender.routes else None,
        training_seconds=contender.seconds,
        stored_bytes=contender.size,
    )
