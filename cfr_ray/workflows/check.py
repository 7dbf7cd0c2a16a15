"""`check`: reading data as `learn` does, with no Ray and no model."""

from collections.abc import Sequence

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import DataSettings, Settings
from cfr_ray.data.advice import for_domain
from cfr_ray.data.call_text import spelled
from cfr_ray.data.checking import Checker
from cfr_ray.data.sample import Sample
from cfr_ray.data.sources import DomainFiles
from cfr_ray.errors import DataError, InputError
from cfr_ray.results import Check, SampleSummary
from cfr_ray.runtime.progress import Progress
from cfr_ray.workflows.inputs import Data, Inputs


def check(
    data: Sequence[Data],
    requested: RequestedSettings,
    settings: Settings,
    progress: Progress,
    *,
    samples: bool,
    skip_bad_rows: bool,
) -> Check:
    """Check each domain. One whose files cannot be found does not stop the others."""
    with Inputs() as inputs:
        located, not_found = _locate(inputs, data)
        if not not_found:
            requested.refuse_other_domains(list(located))
        checks = {}
        for name, files in located.items():
            reading = requested.for_domain(settings, name).reading
            checks[name] = _check_domain(files, reading, progress, samples, skip_bad_rows)
    if len(checks) + len(not_found) > 1:
        return _combined(checks, not_found, samples)
    if not_found:
        return Check(rows=0, test_rows=0, problems=not_found, warnings=[])
    return next(iter(checks.values()))


def _locate(inputs: Inputs, data: Sequence[Data]) -> tuple[dict[str, DomainFiles], list[str]]:
    """Return each domain's files, and what is wrong with the DATA that give none."""
    located: dict[str, DomainFiles] = {}
    not_found = []
    for each in data:
        try:
            found = inputs.unnamed_or_domains(each) if len(data) == 1 else inputs.domains([each])
        except DataError as error:
            not_found.append(str(error))
            continue
        if repeated := sorted(found.keys() & located.keys()):
            raise InputError(f"Two domains are named {repeated[0]}. Name each with NAME=DATA.")
        located |= found
    if not (located or not_found):
        raise InputError("Nothing to check: give at least one [NAME=]DATA.")
    return located, not_found


def _check_domain(
    files: DomainFiles,
    settings: DataSettings,
    progress: Progress,
    samples: bool,
    skip_bad_rows: bool,
) -> Check:
    with progress.stage("Checking") as advance:
        checker = Checker(settings, advance=advance)
        train, test = checker.domain(files)
    problems, skips = checker.problems.texts(), skip_bad_rows and not checker.problems.fatal
    return Check(
        rows=len(train),
        test_rows=len(test),
        problems=[] if skips else problems,
        warnings=checker.warnings + [f"Skipped {text}" for text in problems if skips],
        read_as=checker.usage.read_as,
        ignored=checker.usage.ignored,
        samples=[*map(_summary, train)] if samples else None,
    )


def _combined(checks: dict[str, Check], not_found: list[str], samples: bool) -> Check:
    """The totals, with each domain's own result. Its advice sets only that domain's settings."""
    domains, everything = {}, [*checks, *not_found]
    for name, own in checks.items():
        problems = [for_domain(text, name, everything) for text in own.problems]
        warnings = [for_domain(text, name, everything) for text in own.warnings]
        domains[name] = own.model_copy(update={"problems": problems, "warnings": warnings})
    return Check(
        rows=sum(own.rows for own in domains.values()),
        test_rows=sum(own.test_rows for own in domains.values()),
        problems=not_found + [text for own in domains.values() for text in own.problems],
        warnings=[text for own in domains.values() for text in own.warnings],
        samples=[s for own in domains.values() for s in own.samples or ()] if samples else None,
        domains=domains,
    )


def _summary(sample: Sample) -> SampleSummary:
    """The question is shown with the calls and results that follow it."""
    asked = max(at for at, turn in enumerate(sample.turns) if turn.role == "user")
    return SampleSummary(
        system="\n".join(turn.text for turn in sample.turns if turn.role == "system") or None,
        question="\n".join(map(spelled, sample.turns[asked:])),
        answer=sample.answers[0],
        images=len(sample.images),
    )
