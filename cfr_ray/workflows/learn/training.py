"""What one domain's training is given, and where its checkpoints go."""

import hashlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.data.location import Location
from cfr_ray.data.variations import Variations
from cfr_ray.data.weights import Weights
from cfr_ray.methods.base import TrainingData
from cfr_ray.registry.manifest import Release
from cfr_ray.runtime.executor import Context, TrainingPlan
from cfr_ray.stages.distil import taught_rows
from cfr_ray.stages.encoded_rows import EncodedRows, JoinedRows
from cfr_ray.stages.train import train_experts
from cfr_ray.training.result import TrainingResult, best_step
from cfr_ray.workflows.learn.checks import CheckedDomain
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.plan import EncodedDomain, ExpertPlan

_FEWEST_ANCHORS, _MOST_VARIED_ROWS = 256, 1024
_HIGHEST_RATE = 2e-4


def training_plan(
    job: Job, encoded: EncodedDomain, base: Release | None, start: Weights | None
) -> TrainingPlan:
    """Train on the rows that are not held out, from `start` or afresh."""
    domain, rows = encoded.domain, encoded.train.rows
    spec = domain.settings.spec
    fit, held = (np.flatnonzero(mask).tolist() for mask in (domain.to_fit, domain.validation))
    data = TrainingData(
        rows.take(fit),
        domain.train.has_images,
        start=start,
        domain=domain.name,
        samples=domain.train.take(fit).samples,
        features=encoded.train.sample().features,
        previous=base.expert_set() if base and spec.sequential else None,
        validation=rows.take(held) if held else None,
    )
    if not (base and job.flags.extend and spec.has_heads):
        return resumable(domain.settings, data, job.checkpoints(domain))
    each = math.ceil(_FEWEST_ANCHORS / len(domain.train))
    anchors = anchor_rows(job.context, encoded.plan, base, each)
    data = replace(data, rows=JoinedRows((rows.take(fit), anchors)), anchors=len(anchors))
    return resumable(gentle(job, domain, {}), data, job.checkpoints(domain))


def refitted(
    job: Job, encoded: EncodedDomain, first: TrainingPlan, result: TrainingResult
) -> TrainingResult:
    """Train again from the same start, on the validation rows too, for the best number of steps."""
    steps = best_step(result.validation_losses) or len(result.losses)
    settings = with_values(first.settings, {"train.min_steps": steps, "train.max_steps": steps})
    domain, every = encoded.domain, np.flatnonzero(~encoded.domain.train.out_of_scope).tolist()
    rows, samples = encoded.train.rows.take(every), domain.train.take(every).samples
    data = replace(first.data, rows=rows, samples=samples, validation=None)
    again = resumable(settings, data, job.checkpoints(domain) / "refit")
    return next(train_experts(job.context, f"{domain.name}, with its validation rows", [again]))


def gentle(job: Job, domain: CheckedDomain, values: dict[str, Any]) -> Settings:
    """The settings for training a LoRA further: these values, and a low rate.

    At a first training's rate, the anchor cannot hold the old answers. What the call sets is kept.
    """
    values = values | {
        f"train.{key}": min(_HIGHEST_RATE, getattr(domain.settings.train, key))
        for key in ("learning_rate", "projector_learning_rate")
    }
    sets = job.call.requested.sets
    unset = {key: value for key, value in values.items() if not sets(key, domain.name)}
    return with_values(domain.settings, unset)


def anchor_rows(context: Context, plan: ExpertPlan, base: Release, each: int) -> EncodedRows:
    """Rows that hold a LoRA to its old answers while it learns new ones.

    They are `each` variations of every new row, with the old expert's probabilities as targets.
    """
    domain = plan.domain
    step = math.ceil(len(domain.train) / _MOST_VARIED_ROWS)
    return taught_rows(
        context,
        domain.settings,
        f"{domain.name}: noting its old answers",
        domain.train.take(np.arange(0, len(domain.train), step)),
        base.expert_set(),
        [domain.name],
        Variations(each, plan.earlier.choices),
    )


def resumable(settings: Settings, data: TrainingData, checkpoints: Location) -> TrainingPlan:
    """A checkpoint fits only the very same training, down to the number of workers."""
    previous = data.previous
    built_on = data.start, previous and (previous.router.sha256, previous.experts)
    same = repr((settings.backbone, settings.train, built_on))
    folder = checkpoints / hashlib.sha256(same.encode()).hexdigest()[:16]
    return TrainingPlan(settings, data, folder)
