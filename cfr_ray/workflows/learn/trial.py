"""`expert.kind=auto`: solve the head first, and train a LoRA only where it may win."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cfr_ray.config.values import with_values
from cfr_ray.methods.base import TrainingData
from cfr_ray.stages.train import train_experts
from cfr_ray.stages.validate import validate
from cfr_ray.training.schedule import Schedule
from cfr_ray.workflows.learn.choice import (
    MOST_ANSWERED,
    SURE,
    begin_head,
    estimate,
    percent,
    spread,
    trained_expert,
)
from cfr_ray.workflows.learn.encoding import encode_domains
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.plan import EncodedDomain, ExpertPlan
from cfr_ray.workflows.learn.training import resumable

_STEPS, _MOST_SCORED = 50, 100
_ERRORS = 2
"""A LoRA trains on if, after the trial, it has at most this many times the head's errors."""


def with_loras_decided(job: Job, encoded: Sequence[EncodedDomain]) -> list[EncodedDomain]:
    """Settle each plan that `may_train`. A domain that does train is encoded for that."""
    domains = {each.domain.name: each for each in encoded}
    undecided = [each for each in encoded if each.plan.may_train]
    solving = [begin_head(job.context.executor, each.plan, each.train) for each in undecided]
    trains: dict[str, bool | None] = {}
    for each, pending in zip(undecided, solving, strict=True):
        assert pending is not None
        domains[each.domain.name] = solved = replace(each, head=pending.result())
        trains[each.domain.name] = _without_a_trial(job, solved)
    trains |= _by_trial(job, [domains[name] for name in trains if trains[name] is None])
    lacking = [name for name in trains if trains[name] and not domains[name].plan.uses_backbone]
    for name, is_trained in trains.items():
        plan = replace(domains[name].plan, trains=bool(is_trained), must_be_head=not is_trained)
        domains[name] = replace(domains[name], plan=plan)
    for again in encode_domains(job, [domains[name].plan for name in lacking]):
        domains[again.domain.name] = replace(again, head=domains[again.domain.name].head)
    return list(domains.values())


def _without_a_trial(job: Job, encoded: EncodedDomain) -> bool | None:
    """Whether a LoRA trains. None if only a trial can tell."""
    domain, head = encoded.domain, encoded.head
    assert head is not None
    accuracy, train = estimate(head.marks), domain.settings.train
    held_out = min(int(domain.validation.sum()), MOST_ANSWERED)
    said = f"The head has {percent(head)} of held-out rows right"
    if accuracy >= SURE:
        job.why[domain.name] = f"{said}, which leaves a LoRA little to gain, so none was trained."
        return False
    if held_out and accuracy >= estimate(np.ones(held_out)):
        job.why[domain.name] = f"{said}. The rows are too few to show that a LoRA does better."
        return False
    job.why[domain.name] = f"{said}, so a LoRA was trained."
    is_short = Schedule(int(domain.to_fit.sum()), train).steps <= _STEPS
    cannot_fail = _ERRORS * (1 - accuracy) >= 1
    # A trial starts afresh, so it says little of a LoRA that starts from another.
    return True if is_short or cannot_fail or not held_out or train.start != "fresh" else None


def _by_trial(job: Job, undecided: Sequence[EncodedDomain]) -> dict[str, bool]:
    """Train each LoRA for a few steps, and score it on its validation rows."""
    if not undecided:
        return {}
    plans, sizes = zip(*map(_trial_plan, undecided), strict=True)
    trials, trainings = encode_domains(job, plans), []
    for whole, trial, size in zip(undecided, trials, sizes, strict=True):
        domain, rows = trial.domain, trial.train.rows.take(range(size))
        data = TrainingData(rows, domain.train.has_images, domain=domain.name)
        trainings.append(resumable(domain.settings, data, job.checkpoints(whole.domain) / "trial"))
    title = f"Trial of {', '.join(each.domain.name for each in trials)}"
    list(train_experts(job.context, title, trainings))
    may_win = {}
    for whole, trial, training in zip(undecided, trials, trainings, strict=True):
        domain, head = trial.domain, whole.head
        assert head is not None
        scored = np.arange(len(training.data.rows), len(domain.train))
        held = domain.train.take(scored), trial.train.rows.take(scored.tolist())
        expert = trained_expert(training.folder), trial.plan.lora_readout
        marks = validate(job.context, domain.settings, domain.name, *expert, *held).marks
        may_win[domain.name] = wins = bool(1 - marks.mean() <= _ERRORS * (1 - estimate(head.marks)))
        job.why[domain.name] = (
            f"The head has {percent(head)} of held-out rows right, and a LoRA {marks.mean():.0%} "
            f"after a trial of {_STEPS} steps, so it was {'trained' if wins else 'given up'}."
        )
    return may_win


def _trial_plan(encoded: EncodedDomain) -> tuple[ExpertPlan, int]:
    """The trial's rows are some to train on, then some to score. Also return the first count."""
    domain = encoded.domain
    fit = spread(domain.train, domain.to_fit, _STEPS * domain.settings.train.batch_size)
    rows = np.concatenate([fit, spread(domain.train, domain.validation, _MOST_SCORED)])
    steps = {"train.min_steps": _STEPS, "train.max_steps": _STEPS, "train.validation": 0}
    trial = replace(
        domain,
        settings=with_values(domain.settings, steps),
        train=domain.train.take(rows),
        test=domain.test.take(np.empty(0, int)),
    )
    return ExpertPlan(trial, trains=True, choices=encoded.plan.choices), len(fit)
