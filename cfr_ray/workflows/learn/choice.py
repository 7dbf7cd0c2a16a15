"""Solving a domain's head, and choosing between it and the LoRA on held-out rows."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cfr_ray.data.location import Location
from cfr_ray.data.weights import Weights
from cfr_ray.evaluation.record import HeldOut, commonest_accuracy
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.readout import Readout
from cfr_ray.registry.artifacts import checksum
from cfr_ray.routing.moments import FEWEST_ROWS_A_SUM
from cfr_ray.runtime.executor import Context, Executor, Pending
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.stages.heads import SolvedHead, solve_head
from cfr_ray.stages.validate import validate
from cfr_ray.training.result import read_expert
from cfr_ray.workflows.learn.plan import ExpertPlan

_MOST_ANSWERED = 256
_SURE_WITHOUT_VALIDATION = 0.9


@dataclass(frozen=True)
class Choice:
    readout: Readout
    held_out: HeldOut | None
    warnings: list[str]


def begin_head(
    executor: Executor, plan: ExpertPlan, split: EncodedSplit, earlier: Weights | None = None
) -> Pending[SolvedHead] | None:
    """Start to solve the head, if the plan has one. `earlier` are moments to add to."""
    if plan.in_head is None:
        return None
    answers = plan.domain.answers
    positions = np.full(len(answers.names) + 1, -1)  # The last is for the label -1.
    positions[list(plan.in_head)] = range(len(plan.in_head))
    names, labels = [answers.names[at] for at in plan.in_head], positions[answers.labels]
    return solve_head(executor, split, plan.domain.train, names, labels, _scorer(plan), earlier)


def choose(
    context: Context,
    plan: ExpertPlan,
    split: EncodedSplit,
    head: SolvedHead | None,
    lora: Location | None,
) -> Choice:
    """Pick the one with the higher accuracy on unseen rows. `lora` is its training's folder."""
    domain, readout, marks = plan.domain, Readout(choices=plan.choices), np.empty(0)
    rows = np.flatnonzero(domain.validation)[:_MOST_ANSWERED]
    if lora and len(rows) and not (head and plan.must_be_head):
        read = partial(read_expert, lora)
        expert = Weights(checksum(read()), read, choices=plan.choices)
        held = domain.train.take(rows), split.rows.take(rows.tolist())
        marks, evidence = validate(context, domain.settings, domain.name, expert, *held)
        readout = replace(readout, calibration=Calibration.fit(evidence, marks))
    warnings = []
    if head:
        by_lora = _estimate(marks) if len(marks) else _SURE_WITHOUT_VALIDATION
        by_head = plan.must_be_head or _estimate(head.marks) >= by_lora
        if len(marks):
            context.progress.note(
                f"{domain.name}: on held-out rows, the head has {head.marks.mean():.0%} right and "
                f"the LoRA {marks.mean():.0%}, so the {'head' if by_head else 'LoRA'} answers"
            )
        if by_head:
            readout = replace(head.readout, choices=plan.choices if lora else ())
            marks, rows, warnings = head.marks, split.sample()[1], _about_rare_answers(plan)
    if readout.calibration is None and bool(readout.head) == bool(plan.earlier.head):
        readout = replace(readout, calibration=plan.earlier.calibration)
    held_out = _held_out(plan, marks, rows) if len(marks) else None
    return Choice(readout, held_out, _if_useless(domain.name, held_out) + warnings)


def _scorer(plan: ExpertPlan) -> Scorer:
    return Scorer.of(plan.domain.settings.data)


def _held_out(plan: ExpertPlan, marks: np.ndarray, rows: np.ndarray) -> HeldOut:
    references = [sample.answers for sample in plan.domain.train.take(np.sort(rows))]
    commonest = commonest_accuracy(references, _scorer(plan))
    return HeldOut(rows=len(marks), accuracy=100 * marks.mean(), commonest=commonest)


def _if_useless(name: str, held_out: HeldOut | None) -> list[str]:
    if not (held_out and held_out.commonest and held_out.accuracy <= held_out.commonest + 1e-9):
        return []
    return [
        f"{name}: its expert has {held_out.accuracy:.0f}% of {held_out.rows:,} held-out rows "
        "right, which is no better than always giving the commonest answer "
        f"({held_out.commonest:.0f}%). Check that the answers follow from the questions, or add "
        "rows."
    ]


def _about_rare_answers(plan: ExpertPlan) -> list[str]:
    answers, kept = plan.domain.answers, set(plan.in_head or ())
    if not (rare := [at for at in range(len(answers.names)) if at not in kept]):
        return []
    return [
        f"{plan.domain.name}: its head never gives the {len(rare):,} answers that have fewer "
        f"than {FEWEST_ROWS_A_SUM} rows, such as {answers.names[rare[0]][:80]!r}. They are "
        f"{answers.counts[rare].sum():,} of its rows."
    ]


def _estimate(marks: np.ndarray) -> float:
    """The accuracy by Laplace's rule, so that four right out of four do not beat 97 out of 100."""
    return float((marks.sum() + 1) / (len(marks) + 2))
