"""Encoding the rows of all of a command's domains in one pass."""

from collections.abc import Sequence

from cfr_ray.stages.encode import Split, encode
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.memory import MemoryCheck
from cfr_ray.workflows.learn.plan import EncodedDomain, ExpertPlan


def encode_domains(job: Job, plans: Sequence[ExpertPlan]) -> list[EncodedDomain]:
    """Raises SettingsError, before and after encoding, for a training that would not fit."""
    settings, head = job.call.common, job.registry.head()
    memory = MemoryCheck(job.context.executor, settings)
    for plan in plans:
        memory.require_room(plan)
    splits = [
        Split(rows, training, plan.uses_backbone)
        for plan in plans
        for rows, training in ((plan.domain.train, True), (plan.domain.test, False))
    ]
    title = f"{', '.join(plan.domain.name for plan in plans)}: encoding"
    is_verified = head and any(domain.is_trained for domain in head.manifest.domains)
    done = encode(job.context, settings, title, splits, verify=not is_verified)
    encoded = [*map(EncodedDomain, plans, done[::2], done[1::2])]
    for each in encoded:
        memory.require_room(each.plan, each.train.rows.index["length"])
    return encoded
