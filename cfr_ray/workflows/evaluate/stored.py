"""`evaluate` with no DATA: a release's figures, from its records alone."""

from itertools import groupby

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.evaluation.limits import confidence_limits
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.releases import ReleaseReader
from cfr_ray.registry.scoring import rescored, scored_tests
from cfr_ray.registry.summaries import evaluation_of
from cfr_ray.report.row_file import RowFile
from cfr_ray.results import ConfidenceLimit, Evaluation
from cfr_ray.runtime.progress import Progress


def evaluate_stored(
    reader: ReleaseReader,
    release: Release,
    requested: RequestedSettings,
    row_file: RowFile | None,
    progress: Progress,
) -> Evaluation:
    domains = release.manifest.domains
    requested.refuse_other_domains([domain.name for domain in domains])
    lacks_score = any(domain.tests and domain.score is None for domain in domains)
    asks_again = requested.overrides or (lacks_score and not release.is_export)
    scored = rescored(reader, release, requested) if asks_again else release
    evaluation = evaluation_of(scored)
    if not release.is_export:  # An export has no test records.
        evaluation = evaluation.model_copy(update={"limits": _limits(release, requested)})
    if row_file is None:
        return evaluation
    row_file.refuse_to_replace(s.uri for d in domains for test in d.tests for s in test.sources)
    row_file.refuse_to_replace(training.uri for d in domains for training in d.trainings)
    progress.warn(row_file.add_stored(release, requested))
    row_file.write()
    return evaluation.model_copy(update={"warnings": progress.warnings, "rows": str(row_file.out)})


def _limits(release: Release, requested: RequestedSettings) -> dict[str, list[ConfidenceLimit]]:
    limits = {}
    for name, own in groupby(scored_tests(release, requested), lambda test: test.domain):
        tests = list(own)
        outcomes = [outcome for test in tests for outcome in test.outcomes]
        limits[name] = confidence_limits(outcomes, tests[0].scorer)
    return limits
