"""Storing a domain that was just learned, and making the release that has it."""

from dataclasses import dataclass, replace
from functools import partial

from cfr_ray.errors import ChangedMeanwhileError, InputError
from cfr_ray.registry.manifest import Domain, Manifest, Paired, Release
from cfr_ray.registry.review import Verdict
from cfr_ray.registry.run_data import RunData
from cfr_ray.results import EarlierCorrections
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.commit import Change, commit, solved
from cfr_ray.stages.store import History, NewExpert, store_domain
from cfr_ray.stages.tally import tally
from cfr_ray.training.result import TrainingResult
from cfr_ray.workflows.learn.checks import CheckedDomain
from cfr_ray.workflows.learn.history import history_of, in_place_of
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.kept_corrections import with_earlier_corrections
from cfr_ray.workflows.learn.neighbours import about_taken_rows
from cfr_ray.workflows.learn.pairing import on_shared_tests, on_unseen_rows, without_deleted_tests
from cfr_ray.workflows.learn.plan import EncodedDomain

_ATTEMPTS = 3


@dataclass(frozen=True)
class LearnedDomain:
    name: str
    release: Release
    verdict: Verdict
    earlier_corrections: EarlierCorrections | None


def release_domain(
    job: Job,
    encoded: EncodedDomain,
    expert: NewExpert,
    trained: TrainingResult | None,
    extended: Domain | None = None,
    paired: Paired | None = None,
) -> LearnedDomain:
    """Build on the newest release, so that what others changed meanwhile is kept.

    The caller holds the agent's lock. `extended` is the domain that the expert grew from, if rows
    were first taken out of the stored one. `paired` is a measurement for the review.
    """
    release = partial(release_on, job, encoded, expert, trained, extended=extended, paired=paired)
    for _ in range(_ATTEMPTS - 1):
        try:
            return release(job.registry.head())
        except ChangedMeanwhileError:
            continue
    return release(job.registry.head())


def release_on(
    job: Job,
    encoded: EncodedDomain,
    expert: NewExpert,
    trained: TrainingResult | None,
    base: Release | None,
    extended: Domain | None = None,
    paired: Paired | None = None,
) -> LearnedDomain:
    """Build on `base`. Raises ChangedMeanwhileError if that is no longer the newest release."""
    job.registry.create()
    rows, artifacts = encoded.domain, job.registry.artifacts
    old = unchanged_domain(job, rows.name, base)
    history = history_of(artifacts, encoded, trained.seconds if trained else 0.0, job.flags.logged)
    if old and job.flags.extend:
        history = History.of(extended or old) + history
    elif old:
        history = in_place_of(old, history)
    classifies = rows.settings.spec.classifies
    new = store_domain(artifacts, rows.name, expert, history, classifies=classifies)
    change, earlier = _change(job, encoded, trained, base, new), None
    if old and not job.flags.extend:
        new, earlier = with_earlier_corrections(
            job, rows, old, new, lambda each: solved(job.context, job.registry, change.having(each))
        )
    drops_tests = False
    changes_lora = old and job.flags.extend and not new.by_head and new.weights != old.weights
    if changes_lora and any(test.was_deleted for test in new.tests):
        paired = paired or on_unseen_rows(job, encoded, expert)
        drops_tests = paired is not None
    if paired:
        new = new.model_copy(update={"paired": (paired,)})
        new = without_deleted_tests(new) if drops_tests else new
    warnings: list[str] = []

    def finish(context: Context, draft: Release) -> Manifest:
        manifest = on_shared_tests(job, draft, rows.name) if drops_tests else draft.manifest
        if not (base and rows.corrects):
            return manifest
        counts, warnings[:] = tally(context, base, draft, rows.name, encoded.as_test_set())
        return manifest.model_copy(update={"corrections": counts})

    change = replace(change.having(new), finish=finish)
    release, verdict = commit(job.context, job.registry, change)
    job.warn(warnings + ([] if rows.corrects else about_taken_rows(release.manifest, rows.name)))
    return LearnedDomain(rows.name, release, verdict, earlier)


def unchanged_domain(job: Job, name: str, base: Release | None) -> Domain | None:
    """The domain as `base` has it. Raises InputError if another command has changed it."""
    now, then = (each.manifest.domain(name) if each else None for each in (base, job.call.start))
    if (now and now.trainings) != (then and then.trainings):
        raise InputError(
            f"{name} was changed by another command meanwhile, so nothing was released."
        )
    return now


def _change(
    job: Job,
    encoded: EncodedDomain,
    trained: TrainingResult | None,
    base: Release | None,
    new: Domain,
) -> Change:
    rows, (settings, defaults) = encoded.domain, job.call.on(base)
    is_known = base and base.manifest.domain(new.name)
    verb = "extend" if job.flags.extend else "replace" if is_known else "learn"
    shared = base.manifest.shared if base else None
    if trained and "shared" in trained.weights:
        shared = job.registry.artifacts.write(trained.weights["shared"])
    test_rows = encoded.test.rows if encoded.plan.uses_backbone else rows.test
    return Change(
        f"{verb} {new.name}",
        base,
        job.call.for_domain(settings, new.name),
        defaults,
        domains=base.manifest.domains if base else (),
        shared=shared,
        learned=new.name,
        encoded_tests={rows.test.checksum: test_rows},
        training=trained,
        skipped_rows=rows.skipped_rows,
        data=run_data_of(rows),
    )


def run_data_of(domain: CheckedDomain) -> list[RunData]:
    """Describe a domain's training rows and any test rows, for MLflow."""
    location = domain.files.location
    data = [RunData.of(domain.name, "train", location, domain.train)]
    if len(domain.test):
        test = domain.test_sources[0].location if domain.test_sources else location
        data.append(RunData.of(domain.name, "test", test, domain.test))
    return data
