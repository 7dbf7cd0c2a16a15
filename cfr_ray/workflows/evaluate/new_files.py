"""`evaluate NAME=DATA`: new test files against a release. Nothing is stored."""

from collections.abc import Mapping
from copy import copy
from functools import partial

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.data.advice import for_domain
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import DomainFiles
from cfr_ray.data.untaught import about_untaught
from cfr_ray.errors import DataError
from cfr_ray.evaluation.limits import confidence_limits
from cfr_ray.evaluation.record import Record, Score
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.registry.home import Home
from cfr_ray.registry.manifest import Release, Stage
from cfr_ray.registry.scoring import outcomes, scorer_of
from cfr_ray.registry.summaries import summarise
from cfr_ray.report.row_file import RowFile
from cfr_ray.results import Evaluation
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.answer import TestSet, answer_lacking
from cfr_ray.stages.encode import Split, encode
from cfr_ray.stages.read import checking, warnings_of
from cfr_ray.workflows.call_settings import with_known_reading
from cfr_ray.workflows.learn.objects import ObjectAnswers, with_fields_scorer


def evaluate_files(
    home: Home,
    release: Release,
    located: Mapping[str, DomainFiles],
    requested: RequestedSettings,
    executor: Executor,
    progress: Progress,
    row_file: RowFile | None = None,
) -> Evaluation:
    release = release.with_settings(requested)
    settings = release.manifest.settings
    requested.refuse_other_domains(located)
    if row_file:
        splits_read = (split for each in located.values() for split in (each.train, *each.held_out))
        row_file.refuse_to_replace(str(s.location) for split in splits_read for s in split)
    expert_set, problems, tests, routes = release.expert_set(), [], {}, {}
    rows: dict[str, Rows] = {}
    warnings: list[str] = []
    experts = {name: expert_set.merged_into.get(name, name) for name in located}
    scorers: dict[str, Scorer] = {}
    with Cache(home, "", settings).scratch() as scratch:
        context = Context(executor, scratch, progress)
        for name, files in located.items():
            known, own = (
                release.manifest.domain(experts[name]),
                requested.for_domain(settings, name),
            )
            own = with_known_reading(own, known, requested, name, lists=True)
            with checking(context, own, name) as checker:
                rows[name] = checker.rows_to_score(files)
            if known and known.tests:
                scorers[name] = scorer_of(known, requested)
            else:
                own = with_fields_scorer(own, ObjectAnswers.of(rows[name]), requested, name)
                scorers[name] = Scorer.of(own.data, name)
            empty = [f"{files.location}: has no rows with answers.", *checker.warnings]
            found = checker.problems.texts() or empty * (not len(rows[name]))
            problems += [for_domain(text, name, located) for text in found]
            warnings += warnings_of(checker, name, located)
            taught, several = (
                expert_set.readout_of(experts[name]).labels,
                own.data.lists == "labels",
            )
            if taught and (untaught := about_untaught(rows[name], taught, several=several)):
                warnings.append(for_domain(f"{files.location}: {untaught}.", name, located))
        if problems:
            raise DataError("\n".join(problems))
        progress.warn(warnings)
        images = any(each.has_images for each in rows.values())
        backbone = expert_set.router.reads_prompt or settings.router.needs_backbone(images=images)
        splits = encode(
            context, settings, "Encoding", [Split(r, False, backbone) for r in rows.values()]
        )
        for name, split in zip(rows, splits, strict=True):
            record = Record.of(split.features(), rows[name])
            tests[name] = TestSet(record, partial(copy, split.rows if backbone else rows[name]))
            routes[name] = expert_set.route_as_for(experts[name], record.features)
            tests[name].want(expert_set, routes[name])
        answer_lacking(context, settings, expert_set, list(tests.values()))
        answered = {n: outcomes(test.record, expert_set, routes[n]) for n, test in tests.items()}
        if row_file:
            for name, test in tests.items():
                row_file.add(name, test.record.names, answered[name], scorers[name], rows[name])
            row_file.write()
    scores = {name: Score.of(experts[name], answered[name], scorers[name]) for name in tests}
    accuracy = {name: score.accuracy for name, score in scores.items()}
    stage = Stage(release=release.number, learned=None, accuracy=accuracy)
    limits = {name: confidence_limits(answered[name], scorers[name]) for name in tests}
    more = {"limits": limits, "warnings": warnings, "rows": row_file and str(row_file.out)}
    marked = {name: each.model_labelled for name, each in rows.items() if each.model_labelled}
    summary = summarise(release.number, [stage], scores)
    return summary.model_copy(update={**more, "model_labelled": marked})
