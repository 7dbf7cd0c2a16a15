"""Learning a domain from its rows, or adding rows to one that is known."""

from collections.abc import Sequence

from cfr_ray.data.weights import Weights
from cfr_ray.heads.readout import Readout
from cfr_ray.registry.manifest import Release
from cfr_ray.stages.reduce import reduce_moments
from cfr_ray.stages.store import NewExpert
from cfr_ray.training.result import TrainingResult
from cfr_ray.workflows.learn.choice import begin_head, choose
from cfr_ray.workflows.learn.job import Job, Prepared
from cfr_ray.workflows.learn.neighbours import Neighbours
from cfr_ray.workflows.learn.plan import EncodedDomain
from cfr_ray.workflows.learn.training import training_plan


def learn_rows(job: Job, encoded: EncodedDomain, base: Release | None) -> Prepared:
    """Start the domain's sums and its head, which go on while its expert trains."""
    plan, domain, executor = encoded.plan, encoded.domain, job.context.executor
    old = base.require_domain(domain.name) if base and job.flags.extend else None
    earlier = base.moments(old) if base and old else None

    def nearest_in(release: Release | None) -> Sequence[str]:
        """The other domains, the nearest first. This also warns of an overlap."""
        neighbours = Neighbours.of(executor, release, domain.name, encoded.train)
        job.warn(neighbours.warnings(domain, old.rows if old else 0))
        return neighbours.nearest

    nearest = nearest_in(base)
    moments = reduce_moments(
        executor,
        encoded.train,
        domain.train.subjects,
        earlier,
        embedded=domain.settings.router.embedded_views,
        labels=domain.answers.labels,
    )
    pending_head = begin_head(executor, plan, encoded.train, earlier)
    start = base.expert(old) if base and old else None
    if base and not old and domain.settings.train.start == "nearest":
        start = _first_trained(base, nearest)
    training = training_plan(job, encoded, base, start) if plan.trains else None

    def finish(trained: TrainingResult | None) -> NewExpert:
        if job.flags.adapter:
            return NewExpert(job.flags.adapter, Readout(), moments.result())
        if (newest := job.registry.head()) and newest.number != (base and base.number):
            nearest_in(newest)  # It has the domains that trained together with this one.
        head = pending_head.result() if pending_head else None
        folder = training.folder if training else None
        choice = choose(job.context, plan, encoded.train, head, folder)
        job.warn(choice.warnings)
        files = moments.result() | (head.moments if head else {})
        weights = trained.weights["expert"] if trained else None
        return NewExpert(weights, choice.readout, files, choice.held_out)

    return Prepared(training, finish)


def _first_trained(release: Release, names: Sequence[str]) -> Weights | None:
    domains = map(release.require_domain, names)
    return next((release.expert(each) for each in domains if each.is_trained), None)
