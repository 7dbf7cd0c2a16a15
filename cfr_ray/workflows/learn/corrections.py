"""`learn --extend` with a handful of rows: fix those, and keep the rest."""

import math
from dataclasses import replace

import numpy as np

from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.heads.ledger import Ledger
from cfr_ray.methods.base import TrainingData
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.routing.moments import Features
from cfr_ray.runtime.executor import Executor, TrainingPlan
from cfr_ray.stages.correct import corrected_head, corrected_moments
from cfr_ray.stages.encoded_rows import JoinedRows
from cfr_ray.stages.store import NewExpert
from cfr_ray.stages.validate import validate
from cfr_ray.training.result import TrainingResult
from cfr_ray.workflows.learn.job import Job, Prepared
from cfr_ray.workflows.learn.plan import EncodedDomain
from cfr_ray.workflows.learn.training import anchor_rows, gentle, resumable, training_plan

_ANCHORS, _FEWEST_A_ROW = 48, 2
_TRAINING = {
    "train.epochs": 8,
    "train.min_steps": 100,
    "train.batch_size": 8,
    "train.optimizer": "adamw",
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.weight_decay": 0,
}
"""The steps are a limit: training ends once every correction is answered right."""


def correct(job: Job, encoded: EncodedDomain, base: Release | None) -> Prepared:
    """Update the routing, and whichever of the head or the LoRA serves the domain."""
    assert base is not None
    plan, domain = encoded.plan, encoded.domain
    old, features = base.require_domain(domain.name), encoded.train.features()
    solved = corrected_in_closed_form(
        job.context.executor,
        base,
        old,
        features,
        domain.ledger,
        has_head=plan.head is not None,
        by_head=plan.must_be_head,
    )
    training = _training(job, encoded, base, old) if plan.trains else None

    def finish(trained: TrainingResult | None) -> NewExpert:
        weights = trained.weights["expert"] if trained else solved.weights
        held = plan.lora_readout
        readout = replace(
            solved.readout, choices=held.choices, renamed=held.renamed, schema=held.schema
        )
        return replace(solved, weights=weights, readout=readout if weights else solved.readout)

    return Prepared(training, finish)


def corrected_in_closed_form(
    executor: Executor,
    base: Release,
    old: Domain,
    features: Features,
    rows: Ledger,
    *,
    has_head: bool,
    by_head: bool,
) -> NewExpert:
    """The domain's expert with these rows in its routing and, if it has one, in its head.

    It keeps its calibration, since corrections are too few and too hard to fit one on.
    """
    before, answers, head, head_moments = base.readout(old), rows.current_answers, None, None
    out_of_scope = np.array([answer == OUT_OF_SCOPE for answer in answers])
    embedded = base.manifest.settings.router.embedded_views
    routing = base.moments(old), features, out_of_scope, base.router(), old.name, embedded
    moments, centres = executor.submit_central(corrected_moments, *routing).result()
    if has_head:
        labelled = base.head_moments(old), features, answers
        head, head_moments, counts = executor.submit_central(corrected_head, *labelled).result()
        ledger = Ledger.load(base.head_files(old)) + rows.as_learned(centres, counts)
        head_moments |= ledger.dump()
    readout = replace(before, head=head if by_head else None)
    if by_head != bool(before.head):
        readout = replace(readout, calibration=None, label_calibration=None)
    weights = base.expert(old).read() if old.is_trained else None
    held_out = old.held_out and old.held_out.model_copy(update={"is_current": False})
    return NewExpert(weights, readout, moments, held_out, head_moments)


def _training(job: Job, encoded: EncodedDomain, base: Release, old: Domain) -> TrainingPlan | None:
    """None if the LoRA has every row right. Those rows were misrouted, not misanswered."""
    plan, domain = encoded.plan, encoded.domain
    in_scope = np.flatnonzero(domain.to_fit).tolist()
    asked, rows = domain.train.take(in_scope), encoded.train.rows.take(in_scope)
    start = base.expert(old)
    if not domain.settings.spec.has_heads:  # Such a method trains on corrections as on any rows.
        return training_plan(job, encoded, base, start)
    found = validate(
        job.context, domain.settings, domain.name, start, plan.lora_readout, asked, rows
    )
    if (found.marks == 1).all():
        return None
    each = max(_FEWEST_A_ROW, math.ceil(_ANCHORS / len(rows)))
    repeated = rows.take([*range(len(rows))] * each)
    data = TrainingData(
        JoinedRows((repeated, anchor_rows(job.context, plan, base, each))),
        domain.train.has_images,
        start=start,
        domain=domain.name,
        validation=rows,
        corrects=True,
    )
    return resumable(gentle(job, domain, _TRAINING), data, job.checkpoints(domain))
