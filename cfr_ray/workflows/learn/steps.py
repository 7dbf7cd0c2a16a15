"""The steps of `learn`, in order. It is Algorithm 1 of the CF-Router paper."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from cfr_ray.config.command_line import cfr_command
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.sources import DomainFiles
from cfr_ray.evaluation.verdicts import judge_in_use
from cfr_ray.registry.champions import finish_interrupted
from cfr_ray.registry.damage import is_damaged
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.review import Verdict, standing_verdict
from cfr_ray.registry.store import CHALLENGER, CHAMPION, Registry
from cfr_ray.results import Corrections, EarlierCorrections
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, Executor
from cfr_ray.runtime.locks import changing, exclusive
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.train import train_experts
from cfr_ray.workflows.call_settings import CallSettings
from cfr_ray.workflows.learn.checks import (
    CheckedDomain,
    check_domains,
    refuse_conflict,
    refuse_missing_view,
)
from cfr_ray.workflows.learn.corrections import correct
from cfr_ray.workflows.learn.encoding import encode_domains
from cfr_ray.workflows.learn.flags import LearnFlags, import_adapter
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.language import with_readable_language
from cfr_ray.workflows.learn.near_misses import refuse_near_misses
from cfr_ray.workflows.learn.new_rows import learn_rows
from cfr_ray.workflows.learn.plan import EncodedDomain, plan_expert
from cfr_ray.workflows.learn.release import (
    LearnedDomain,
    release_domain,
    release_on,
    unchanged_domain,
)
from cfr_ray.workflows.learn.trial import with_loras_decided


@dataclass(frozen=True)
class LearnResult:
    release: Release
    verdict: Verdict
    learned: list[str]
    warnings: list[str]
    usages: dict[str, Usage]
    corrections: Corrections | None
    earlier_corrections: dict[str, EarlierCorrections]
    why: dict[str, str]


def learn(
    registry: Registry,
    located: Mapping[str, DomainFiles],
    call: CallSettings,
    flags: LearnFlags,
    executor: Executor,
    progress: Progress,
) -> LearnResult:
    """Check and encode all of the domains, then train and release them in order."""
    cache, done = Cache(registry.home, registry.agent, call.common), list[LearnedDomain]()
    with cache.scratch() as scratch, ExitStack() as locks:
        job = Job(Context(executor, scratch, progress), registry, call, flags, cache)
        job, domains = _check(job, located)
        left = _not_yet_learned(job, domains)
        for domain in (each for each in left if each.settings.data.scorer == "judge"):
            judge_in_use().require(domain.name)
        # Another run of the same domain would share its checkpoints, so wait for that to end.
        for name in sorted(domain.name for domain in left):
            lock = exclusive(registry.home, f"domain-{registry.agent}.{name}")
            locks.enter_context(lock)
        if left := _not_yet_learned(job, left):
            job, left = with_readable_language(job, left)
            plans = [plan_expert(domain, call.start, job.flags) for domain in left]
            for group in _trained_together(with_loras_decided(job, encode_domains(job, plans))):
                done += _train_and_release(job, group)
    return _result(job, domains, done)


def _check(job: Job, located: Mapping[str, DomainFiles]) -> tuple[Job, list[CheckedDomain]]:
    """Find every problem of every domain. The job that is returned has its adapter converted."""
    domains = check_domains(job.context, located, job.call, job.flags)
    if job.flags.adapter:
        adapter, warnings = import_adapter(job.context, job.call.common, job.flags.adapter)
        job = replace(job, flags=replace(job.flags, adapter=adapter))
        job.warn(warnings)
    for domain in domains:
        refuse_conflict(domain, start := job.call.start, job.flags)
        if start and job.flags.extend and not job.flags.new_answers:
            known = start.require_domain(domain.name)
            if not domain.is_in(known, job.flags):
                refuse_near_misses(domain, start.readout(known).labels)
    refuse_missing_view(domains, job.call, job.flags)
    return job, domains


def _not_yet_learned(job: Job, domains: Sequence[CheckedDomain]) -> Sequence[CheckedDomain]:
    """Leave out the domains that the agent has already, and say so."""
    head, left = job.registry.head(), []
    for domain in domains:
        known = head.manifest.domain(domain.name) if head else None
        if not (head and known and _needs_no_training(domain, known, head, job.flags)):
            left.append(domain)
        else:
            job.context.progress.note(f"{domain.name}: already learned, so skipped")
            # A run that was killed after its release leaves its checkpoints behind.
            job.checkpoints(domain).delete_folder()
            if domain.tests_differ_from(known):
                command = cfr_command("evaluate", f"{domain.name}=DATA")
                kept = f"{domain.name} keeps the test rows and scorer that it was learned with."
                job.warn([f"{kept} To score others, run: {command}"])
    return left


def _needs_no_training(
    domain: CheckedDomain, known: Domain, head: Release, flags: LearnFlags
) -> bool:
    """A domain with damaged files is learned again, if these rows are all that it had."""
    can_be_mended = not flags.extend and domain.is_all_of(known)
    return domain.is_in(known, flags) and not (can_be_mended and is_damaged(head, known))


def _trained_together(encoded: Sequence[EncodedDomain]) -> Iterator[list[EncodedDomain]]:
    """Cut the domains into groups, each of which starts the training workers at most once."""
    group: list[EncodedDomain] = []
    for each in encoded:
        settings = each.domain.settings
        needs_the_last_release = settings.spec.sequential or settings.train.start == "nearest"
        if group and (needs_the_last_release or not group[0].plan.trains):
            yield group
            group = []
        group.append(each)
    yield group


def _train_and_release(job: Job, group: Sequence[EncodedDomain]) -> Iterator[LearnedDomain]:
    """One release for each domain. A failed training does not hold back the domains before it."""
    registry = job.registry
    # A sequential method trains on the newest release, which must stay the newest until it is done.
    is_sequential = job.call.common.spec.sequential
    with changing(registry) if is_sequential else nullcontext():
        base, prepared = registry.head(), []
        for each in group:
            unchanged_domain(job, each.domain.name, base)
            prepared.append((correct if each.domain.corrects else learn_rows)(job, each, base))
        plans = [each.training for each in prepared if each.training]
        results = train_experts(job.context, ", ".join(plan.data.domain for plan in plans), plans)
        for each, ready in zip(group, prepared, strict=True):
            trained = next(results) if ready.training else None
            expert = ready.finish(trained)
            if is_sequential:
                learned = release_on(job, each, expert, trained, base)
            else:
                with changing(registry):
                    learned = release_domain(job, each, expert, trained)
            job.cache.checkpoints(learned.name).delete_folder()
            for split in (each.train, each.test):
                split.rows.folder.delete_folder()
            yield learned


def _result(
    job: Job, domains: Sequence[CheckedDomain], done: Sequence[LearnedDomain]
) -> LearnResult:
    if done:
        release, verdict = done[-1].release, done[-1].verdict
    else:
        with changing(job.registry):
            release = job.registry.release(CHALLENGER)
            if release.manifest.stages[-1].learned in [domain.name for domain in domains]:
                finish_interrupted(job.registry, release.manifest.change)
        champion = job.registry.find(CHAMPION)
        verdict = standing_verdict(release, champion, "everything was already learned")
    counts = [each.release.manifest.corrections for each in done]
    return LearnResult(
        release,
        verdict,
        [each.name for each in done],
        job.context.progress.warnings,
        {domain.name: domain.usage for domain in domains},
        reduce(add, filter(None, counts)) if any(counts) else None,
        {each.name: each.earlier_corrections for each in done if each.earlier_corrections},
        job.why,
    )
