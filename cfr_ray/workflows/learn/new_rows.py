"""Learning a domain from its rows, or adding rows to one that is known."""

from collections.abc import Sequence
from dataclasses import replace

from cfr_ray.data.weights import Files, Weights
from cfr_ray.heads.ledger import Ledger
from cfr_ray.heads.readout import Readout
from cfr_ray.registry.manifest import Release
from cfr_ray.stages.reduce import reduce_moments
from cfr_ray.stages.store import NewExpert
from cfr_ray.training.result import TrainingResult
from cfr_ray.workflows.learn.choice import begin_head, choose
from cfr_ray.workflows.learn.job import Job, Prepared
from cfr_ray.workflows.learn.neighbours import Neighbours
from cfr_ray.workflows.learn.plan import EncodedDomain
from cfr_ray.workflows.learn.training import refitted, training_plan


def learn_rows(job: Job, encoded: EncodedDomain, base: Release | None) -> Prepared:
    """Start the domain's sums and its head, which go on while its expert trains."""
    plan, domain, executor = encoded.plan, encoded.domain, job.context.executor
    old = base.require_domain(domain.name) if base and job.flags.extend else None

    def nearest_in(release: Release | None) -> Sequence[str]:
        """The other domains, the nearest first. This also warns of an overlap."""
        neighbours = Neighbours.of(executor, release, domain.name, encoded.train)
        job.warn(neighbours.warnings(domain, old.rows if old else 0))
        return neighbours.nearest

    nearest = nearest_in(base)
    moments = reduce_moments(
        executor,
        encoded.train,
        domain.train,
        base.moments(old) if base and old else None,
        embedded=domain.settings.router.embedded_views,
        labels=domain.answers.labels,
        every_answer=bool(plan.head and not plan.head.several),
    )
    earlier_head = base.head_moments(old) if base and old else None
    solving = None if encoded.head else begin_head(executor, plan, encoded.train, earlier_head)
    start = base.expert(old) if base and old and old.is_trained else None
    if base and not old and domain.settings.train.start == "nearest":
        start = _first_trained(base, nearest)
    training = training_plan(job, encoded, base, start) if plan.trains else None

    def weights_of(trained: TrainingResult | None, by_head: bool) -> Files | None:
        if not (training and trained):
            # A LoRA that is extended only by out-of-scope rows stays as it is.
            return start.read() if start and old and not by_head else None
        if old:
            return trained.weights["expert"]
        if by_head:  # A LoRA that lost would only keep the head's rows from being forgotten.
            return None
        final = refitted(job, encoded, training, trained) if domain.refits else trained
        return final.weights["expert"]

    def finish(trained: TrainingResult | None) -> NewExpert:
        if job.flags.adapter:
            return NewExpert(job.flags.adapter, Readout(), moments.result().moments)
        if (newest := job.registry.head()) and newest.number != (base and base.number):
            nearest_in(newest)  # It has the domains that trained together with this one.
        head, reduced = solving.result() if solving else encoded.head, moments.result()
        folder = training.folder if training else None
        choice = choose(job.context, plan, encoded.train, head, folder)
        job.warn(choice.warnings)
        if choice.why:
            job.why[domain.name] = choice.why
        weights, head_moments = weights_of(trained, bool(choice.readout.head)), None
        readout = choice.readout if weights else replace(choice.readout, choices=(), renamed={})
        if head:
            ledger = Ledger.load(earlier_head.read() if earlier_head else {})
            ledger += domain.ledger.as_learned(reduced.centres, 1)
            head_moments = head.moments | ledger.dump()
        return NewExpert(weights, readout, reduced.moments, choice.held_out, head_moments)

    return Prepared(training, finish)


def _first_trained(release: Release, names: Sequence[str]) -> Weights | None:
    domains = map(release.require_domain, names)
    return next((release.expert(each) for each in domains if each.is_trained), None)
