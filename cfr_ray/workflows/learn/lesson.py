"""Learning the rows that a server took from its log: a teacher's answers, or corrections.

It is `learn --extend`, but a head first loses the teacher's rows that no longer hold. No test set
is stored. The review compares the champion and the new expert on the lesson's own rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import DomainFiles
from cfr_ray.data.weights import Files, Weights
from cfr_ray.errors import InputError
from cfr_ray.heads.ledger import Ledger
from cfr_ray.heads.running_calibration import kept_evidence, recalibrated
from cfr_ray.registry.forgetting import forgotten_at
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.review import Verdict, standing_verdict
from cfr_ray.registry.store import CHALLENGER, CHAMPION, Registry
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.locks import changing, exclusive
from cfr_ray.runtime.progress import Progress
from cfr_ray.serving.jobs.records import Lesson
from cfr_ray.stages.heads import SolvedHead
from cfr_ray.stages.read import checking, warnings_of
from cfr_ray.stages.train import train_experts
from cfr_ray.workflows.call_settings import CallSettings, with_known_reading
from cfr_ray.workflows.edit.forget_rows import features_of
from cfr_ray.workflows.edit.without_rows import WithoutRows, entries_of
from cfr_ray.workflows.learn.checks import CheckedDomain, refuse_conflict, refuse_missing_view
from cfr_ray.workflows.learn.choice import begin_head
from cfr_ray.workflows.learn.corrections import correct
from cfr_ray.workflows.learn.encoding import encode_domains
from cfr_ray.workflows.learn.flags import LearnFlags
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.language import with_readable_language
from cfr_ray.workflows.learn.new_rows import learn_rows
from cfr_ray.workflows.learn.objects import ObjectAnswers
from cfr_ray.workflows.learn.pairing import on_unseen_rows
from cfr_ray.workflows.learn.plan import EncodedDomain, plan_expert
from cfr_ray.workflows.learn.release import release_domain
from cfr_ray.workflows.learn.steps import LearnResult

_NONE = np.empty(0, int)


@dataclass(frozen=True)
class TakenRows:
    name: str
    files: DomainFiles
    """Corrections come with test rows, which show what they break."""
    dropped: DomainFiles | None
    lesson: Lesson


def learn_lesson(
    registry: Registry,
    taken: TakenRows,
    call: CallSettings,
    flags: LearnFlags,
    executor: Executor,
    progress: Progress,
) -> LearnResult:
    """Make at most one release. Running it again learns nothing twice."""
    flags = replace(flags, logged=taken.lesson.logged)
    by_name = {key: value for key, value in call.passing.items() if key.endswith(".by_name")}
    call, cache = replace(call, lasting=by_name), Cache(registry.home, registry.agent, call.common)
    lock = exclusive(registry.home, f"domain-{registry.agent}.{taken.name}")
    with cache.scratch() as scratch, lock:
        job = Job(Context(executor, scratch, progress), registry, call, flags, cache)
        release, verdict = _learn(job, taken)
    return LearnResult(release, verdict, [taken.name], progress.warnings, {}, None, {}, job.why)


def _learn(job: Job, taken: TakenRows) -> tuple[Release, Verdict]:
    start, name = job.call.start, taken.name
    assert start is not None
    stored, champion = start.manifest.domain(name), job.registry.find(CHAMPION)
    unchanged = start, standing_verdict(start, champion, "its rows were already learned")
    if stored and any(each.uri == str(taken.files.location) for each in stored.trainings):
        return unchanged
    _refuse_if_overtaken(job, taken)
    domain, base, extended = _checked(job, taken, stored), start, None
    refuse_conflict(domain, start, job.flags)
    refuse_missing_view([domain], job.call, job.flags)
    if stored and job.flags.extend:
        extended = _without_dropped(job, taken, domain, stored)
        if extended is None:
            job = replace(job, flags=replace(job.flags, extend=False, replace=True))
        else:
            domains = tuple(extended if d.name == name else d for d in start.manifest.domains)
            base = replace(start, manifest=start.manifest.model_copy(update={"domains": domains}))
            domain = replace(domain, train=_unknown_rows(domain, base, extended))
    if not len(domain.train):
        return unchanged
    if stored is None:
        with_readable_language(job, [domain])  # The agent has its embedder, so this only warns.
    (encoded,) = encode_domains(job, [plan_expert(domain, base, job.flags)])
    kept = kept_evidence(start.head_files(stored)) if stored and extended else {}
    if not domain.corrects:
        earlier = base.head_moments(extended) if extended else None
        encoded = replace(encoded, head=_solved_head(job, encoded, earlier, kept))
    prepared = (correct if domain.corrects else learn_rows)(job, encoded, base)
    plans = [prepared.training] if prepared.training else []
    trained = next(train_experts(job.context, name, plans), None)
    expert = prepared.finish(trained)
    if expert.head_moments:
        expert = replace(expert, head_moments=kept | expert.head_moments)
    paired = on_unseen_rows(job, encoded, expert)
    untested = replace(domain, test=domain.test.take(_NONE))
    encoded = replace(encoded, plan=replace(encoded.plan, domain=untested))
    with changing(job.registry):
        _refuse_if_overtaken(job, taken)
        learned = release_domain(job, encoded, expert, trained, extended, paired)
    job.cache.checkpoints(name).delete_folder()
    return learned.release, learned.verdict


def _refuse_if_overtaken(job: Job, taken: TakenRows) -> None:
    """Refuse to undo a person's `forget`, or to serve a release that waits for a person."""
    if forgotten_at(job.registry, taken.name) >= taken.lesson.logged[0]:
        raise InputError(f"{taken.name} was forgotten meanwhile, so these rows are not learned.")
    aliases = job.registry.aliases()
    if aliases.get(CHAMPION) != aliases.get(CHALLENGER):
        raise InputError(
            "A release waits to be promoted or rolled back, so nothing is added to it."
        )


def _checked(job: Job, taken: TakenRows, stored: Domain | None) -> CheckedDomain:
    name, call = taken.name, job.call
    settings = call.by_domain([name])[name]
    settings = with_known_reading(settings, stored, call.requested, name, lists=job.flags.extend)
    with checking(job.context, settings, name) as checker:
        train, test = checker.domain(taken.files, is_whole=False, is_tested=True)
    checker.insist(skip_bad_rows=True)
    job.warn(warnings_of(checker, name, [name]))
    return CheckedDomain(
        name,
        settings,
        taken.files,
        train,
        test,
        checker.problems.bad_rows,
        (),
        checker.usage,
        corrects=taken.lesson.corrects,
        objects=ObjectAnswers.of(train) if settings.spec.has_heads else ObjectAnswers(),
    )


def _without_dropped(
    job: Job, taken: TakenRows, domain: CheckedDomain, stored: Domain
) -> Domain | None:
    """Return the domain without the dropped rows, or None if it has no others."""
    if taken.dropped is None or stored.is_trained or job.call.start is None:
        return stored
    with checking(job.context, domain.settings, domain.name, limits=False) as checker:
        rows = checker.rows(taken.dropped.train)
    found = WithoutRows(job.call.start, stored, rows)
    teachers = {each.checksum for each in stored.trainings if each.logged and each.model_labelled}
    is_teachers = [
        bool(entries) and all(found.ledger.batch(at).training in teachers for at in entries)
        for entries in found.entries
    ]
    edit = replace(found, rows=rows.take(np.flatnonzero(is_teachers)))
    if not edit.owners:
        return stored
    job.context.progress.note(
        f"{domain.name}: {len(edit.owners):,} model-labelled rows no longer hold, so they go."
    )
    if len(edit.owners) < stored.rows:
        return edit.store(features_of(job.context, edit))
    return stored if domain.corrects else None


def _unknown_rows(domain: CheckedDomain, base: Release, old: Domain) -> Rows:
    """Leave out a teacher's row whose prompt is known, and a correction whose answer is too."""
    ledger, rows = Ledger.load(base.head_files(old)), domain.train
    entries = entries_of(ledger, rows) if domain.corrects else ledger.find(rows.prompts)
    return rows.take(np.flatnonzero([not each for each in entries]))


def _solved_head(
    job: Job, encoded: EncodedDomain, earlier: Weights | None, evidence: Files
) -> SolvedHead | None:
    """Solve the plan's head, if any, and calibrate it with the evidence of earlier lessons."""
    solving = begin_head(job.context.executor, encoded.plan, encoded.train, earlier)
    if solving is None:
        return None
    head = solving.result()
    calibration, files = recalibrated(evidence, head.evidence)
    readout = replace(head.readout, calibration=calibration)
    return replace(head, readout=readout, moments=head.moments | files)
