"""A job's two steps: the check of its data, and the ordinary `learn`."""

import traceback
from dataclasses import replace

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import Settings
from cfr_ray.data.checking import Checker
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import DomainFiles
from cfr_ray.errors import CfrError
from cfr_ray.evaluation.verdicts import judged_by
from cfr_ray.registry.history import end_wait
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.store import CHALLENGER, CHAMPION, Registry
from cfr_ray.runtime.executors import Executors
from cfr_ray.runtime.locks import changing
from cfr_ray.serving.jobs.records import Ending, Failure, Job, Outcome
from cfr_ray.serving.jobs.runners import Step
from cfr_ray.serving.jobs.store import JobStore
from cfr_ray.serving.jobs.supervisor import is_made_by
from cfr_ray.teacher.endpoint import Endpoint
from cfr_ray.workflows.call_settings import CallSettings, with_known_reading
from cfr_ray.workflows.job.events import JobProgress
from cfr_ray.workflows.job.gpu_sharing import when_it_fits
from cfr_ray.workflows.job.judging import judge_for
from cfr_ray.workflows.job.old_lessons import end_old_lessons
from cfr_ray.workflows.learn.flags import LearnFlags
from cfr_ray.workflows.learn.lesson import TakenRows, learn_lesson
from cfr_ray.workflows.learn.steps import LearnResult, learn

_FEWEST_TO_HOLD_OUT, _FEWEST_WITH_VALIDATION, _SHARE_HELD_OUT = 10, 15, 0.2
_TESTS_ARE_GONE = (
    " The domain's earlier test rows were deleted with their job, so nothing could measure its "
    f"LoRA. Send a validation_file, or extend it by at least {_FEWEST_TO_HOLD_OUT} rows."
)


def run_step(store: JobStore, identity: str, step: Step, teacher: Endpoint | None = None) -> None:
    """Run a step and store its ending. Running it again after a kill learns nothing twice."""
    job, registry = store.get(identity), Registry(store.home, store.agent)
    head = registry.release(CHALLENGER)
    names = [*(domain.name for domain in head.manifest.domains), *head.manifest.merged_into]
    progress = JobProgress(store, job, names)
    try:
        with progress.with_logged_warnings():
            if step == "check":
                ending = _check(store, job, head)
            else:
                job = _with_test_rows(store, job, head, progress)
                with judged_by(judge_for(job, registry, head, teacher, progress)):
                    ending = _learn(store, job, registry, progress)
    except CfrError as error:
        traceback.print_exc()
        ending = Ending(error=progress.failure(error))
    except Exception:
        traceback.print_exc()
        message = "The job failed. Its output on the server has the cause."
        ending = Ending(error=Failure(code="internal_error", message=message))
    store.save_ending(identity, step, ending)


def _files(store: JobStore, job: Job) -> DomainFiles:
    upload, request = Location.of(store.upload(job.id)), job.request
    files = find_files(upload / request.data)
    if request.test_data is None:
        return files
    tests = find_files(upload / request.test_data)
    return replace(files, held_out=(tests.test or tests.train, *files.held_out))


def _requested(store: JobStore, job: Job) -> RequestedSettings:
    """The job's settings. Its `data.images` starts from the top of the upload."""
    settings = dict(job.request.settings)
    if images := settings.get("data.images"):
        settings["data.images"] = str(Location.of(store.upload(job.id)) / str(images))
    return RequestedSettings.of(None, settings)


def _check(store: JobStore, job: Job, head: Release) -> Ending:
    """Find the bad rows, as `learn` will read them. No model is loaded."""
    _read(store, job, head)
    return Ending()


def _read(store: JobStore, job: Job, head: Release) -> tuple[Settings, Rows, Rows]:
    """Return the domain's settings, and the job's training and test rows."""
    request, name = job.request, job.request.domain
    requested = _requested(store, job)
    settings = requested.for_domain(requested.resolve(head.manifest.defaults)[0], name)
    known = head.manifest.domain(name)
    settings = with_known_reading(settings, known, requested, name, lists=request.extend)
    checker = Checker(settings.reading)
    rows = checker.domain(_files(store, job), is_whole=not request.extend)
    checker.insist(skip_bad_rows=request.skip_bad_rows)
    return settings, *rows


def _with_test_rows(store: JobStore, job: Job, head: Release, progress: JobProgress) -> Job:
    """Hold out some of an upload's few rows, if nothing else could measure the LoRA they change.

    More rows than `train.corrections` have validation rows, which do that.
    """
    request, known = job.request, head.manifest.domain(job.request.domain)
    is_lora = request.files and request.extend and known and not known.by_head
    if not (known and is_lora and any(test.was_deleted for test in known.tests)):
        return job
    settings, train, test = _read(store, job, head)
    most = min(settings.train.corrections, known.rows)
    if len(test) or "data.holdout" in request.settings:
        return job
    if not _FEWEST_TO_HOLD_OUT <= len(train) <= max(most, _FEWEST_WITH_VALIDATION):
        return job
    warning = (
        f"{known.name}: its test rows were deleted with their job, so {_SHARE_HELD_OUT:.0%} of "
        "these rows are tested on, and not learned. To learn them all, send a validation_file."
    )
    progress.warn([warning])
    holding = {"settings": request.settings | {"data.holdout": _SHARE_HELD_OUT}}
    return job.model_copy(update={"request": request.model_copy(update=holding)})


def _learn(store: JobStore, job: Job, registry: Registry, progress: JobProgress) -> Ending:
    champion_before = registry.aliases().get(CHAMPION)
    done = when_it_fits(lambda: _learn_once(store, job, registry, progress), progress)
    release, verdict, name = done.release, done.verdict, job.request.domain
    is_own = is_made_by(release, job, store)
    if is_own and verdict.failed:
        _discard(registry, release)
    if job.request.lesson:
        end_old_lessons(registry, progress)
    domain = release.manifest.domain(name)
    assert domain is not None
    outcome = Outcome(
        release=release.number,
        # A job that was killed after its release finds that release as the champion.
        champion_before=release.manifest.parent
        if is_own and champion_before == release.number
        else champion_before,
        learned=is_own,
        promoted=verdict.promoted,
        failed_review=verdict.failed,
        reason=progress.for_the_caller(verdict.reason),
        via="head" if domain.by_head else "lora",
        accuracy=domain.score.accuracy if domain.score else None,
        corrections=release.manifest.corrections if is_own else None,
    )
    if why := done.why.get(name):
        progress.note(f"{name}: {why}")
    _tell_of(outcome, job, progress)
    if not verdict.failed:
        return Ending(outcome=outcome)
    message = f"The release failed its review; {outcome.reason}."
    message += _TESTS_ARE_GONE * _lacks_uploaded_tests(domain)
    return Ending(outcome=outcome, error=Failure(code="failed_review", message=message))


def _learn_once(
    store: JobStore, job: Job, registry: Registry, progress: JobProgress
) -> LearnResult:
    request = job.request
    requested = _requested(store, job)
    flags = LearnFlags(
        request.replace,
        request.extend,
        request.skip_bad_rows,
        new_answers=request.new_answers,
    )
    flags.check(1)
    with Executors().for_call() as executor:
        call = CallSettings.of(registry.head(), requested, executor.has_gpu)
        call = replace(call, lasting={})  # No caller changes the agent's defaults.
        files = _files(store, job)
        if request.lesson is None:
            return learn(registry, {request.domain: files}, call, flags, executor, progress)
        dropped = request.lesson.dropped
        gone = find_files(Location.of(store.upload(job.id)) / dropped) if dropped else None
        taken = TakenRows(request.domain, files, gone, request.lesson)
        return learn_lesson(registry, taken, call, flags, executor, progress)


def _discard(registry: Registry, release: Release) -> None:
    """Make its parent the challenger again, so that the next release does not build on it."""
    with changing(registry):
        aliases, parent = registry.aliases(), release.manifest.parent
        if parent and aliases.get(CHALLENGER) == release.number != aliases.get(CHAMPION):
            registry.point(CHALLENGER, parent)
            end_wait(registry, release.number, "Discarded")


def _tell_of(outcome: Outcome, job: Job, progress: JobProgress) -> None:
    name = job.request.domain
    if outcome.accuracy is not None:
        progress.note(f"{name}: {outcome.accuracy:.1f}% of its test rows are right.")
    if counts := outcome.corrections:
        progress.note(f"{name}: {counts.fixed} of {counts.given} corrections now hold.")
    if job.request.lesson:
        return
    unused = [key for key in job.request.settings if key.startswith("train.")]
    if outcome.via == "head" and unused:
        progress.note(
            f"{name} is answered by a head, which is solved and not trained. So a LoRA's "
            f"hyperparameters did not apply (set: {', '.join(unused)}).",
            "warn",
        )


def _lacks_uploaded_tests(domain: Domain) -> bool:
    is_gone = any(test.was_deleted for test in domain.tests)
    return is_gone and bool(domain.score and domain.score.unanswered)
