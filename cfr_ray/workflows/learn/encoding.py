"""Encoding the rows of all of a command's domains in one pass."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from cfr_ray.config.command_line import cfr_command
from cfr_ray.models.memory import Footprint, TrainingLoad
from cfr_ray.stages.describe import BackboneFacts, describe_backbone
from cfr_ray.stages.encode import Split, encode
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.objects import with_keys_in_order
from cfr_ray.workflows.learn.plan import EncodedDomain, ExpertPlan

_MEASURED_ROWS, _SHRUNK_FAR = 200, 2.5


def encode_domains(job: Job, plans: Sequence[ExpertPlan]) -> list[EncodedDomain]:
    """Raises SettingsError, before and after encoding, for a training that would not fit."""
    if not plans:
        return []
    settings, executor, head = job.call.common, job.context.executor, job.registry.head()
    is_first = not (head and any(domain.is_trained for domain in head.manifest.domains))
    facts, footprint = None, None
    if on_backbone := [plan.domain for plan in plans if plan.uses_backbone]:
        images = any(each.train.has_images or each.test.has_images for each in on_backbone)
        facts = describe_backbone(executor, settings, images=images)
        footprint = facts.footprint
        if facts.notice and is_first:
            job.context.progress.note(facts.notice)
    for plan in plans:
        _require_room(footprint, plan)
        if plan.trains and not plan.domain.corrects:
            executor.check_room(plan.domain.settings)
        job.warn(plan.warnings + _about_shrinking(job, plan, facts))
    splits = []
    for plan in plans:
        schema, backbone = plan.lora_readout.schema, plan.uses_backbone
        rewrite = partial(with_keys_in_order, schema) if schema else None
        splits += [Split(plan.domain.train, True, backbone, rewrite=rewrite)]
        splits += [Split(plan.domain.test, False, backbone)]
    title = f"{', '.join(plan.domain.name for plan in plans)}: encoding"
    trains = any(plan.trains and not plan.domain.corrects for plan in plans)
    done = encode(job.context, settings, title, splits, verify=is_first, trains=trains, facts=facts)
    encoded = [*map(EncodedDomain, plans, done[::2], done[1::2])]
    for each in encoded:
        _require_room(footprint, each.plan, each.train.rows.index["length"])
    return encoded


def _about_shrinking(job: Job, plan: ExpertPlan, facts: BackboneFacts | None) -> list[str]:
    """A warning if the backbone sees the domain's images at far less than their size."""
    rows, seen = plan.domain.train, facts.resolution if facts else None
    if not (plan.trains and rows.has_images and seen):
        return []
    some = rows.take(np.flatnonzero(rows.index["images"])[:_MEASURED_ROWS])
    sizes = sorted((p.size for each in some for p in each.images if p.size), key=math.prod)
    width, height = sizes[len(sizes) // 2]
    if (factor := math.sqrt(width * height / seen.pixels)) < _SHRUNK_FAR:
        return []
    # Only a first `learn` can set these.
    upgrade = cfr_command("upgrade", "--to", "NEW_AGENT")
    command = f"run `{upgrade}` with" if job.call.start else "start the agent with"
    return [
        f"{plan.domain.name}: a typical image of {width:,} × {height:,} pixels is shrunk to "
        f"1/{factor:.1f} of its side, so small print and fine detail are lost. To keep more, "
        f"{command}: --set {seen.more}"
    ]


def _require_room(
    footprint: Footprint | None, plan: ExpertPlan, lengths: np.ndarray | None = None
) -> None:
    """`lengths` are its training rows' tokens, which are known once they are encoded."""
    if not (plan.uses_backbone and footprint):
        return
    load = TrainingLoad(plan.domain.train.has_images)
    if lengths is not None:
        fit = lengths[~plan.domain.validation]
        load = TrainingLoad(load.has_images, len(fit), int(fit.min()), int(fit.max()))
    footprint.require_room(plan.domain.settings, load if plan.trains else None)
