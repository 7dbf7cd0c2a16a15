"""Solving a domain's head, and choosing between it and the LoRA on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.weights import Weights
from cfr_ray.evaluation.record import HeldOut, commonest_accuracy
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.heads.calibration import Calibration
from cfr_ray.heads.readout import Readout
from cfr_ray.registry.artifacts import checksum
from cfr_ray.runtime.executor import Context, Executor, Pending
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.stages.heads import SolvedHead, solve_head
from cfr_ray.stages.validate import validate
from cfr_ray.training.result import read_expert
from cfr_ray.workflows.learn.plan import ExpertPlan

MOST_ANSWERED = 256
SURE = 0.9
"""The accuracy of a head that leaves a LoRA too little to gain."""


@dataclass(frozen=True)
class Choice:
    readout: Readout
    held_out: HeldOut | None
    warnings: list[str]
    why: str | None = None
    """Set if a head and a LoRA were compared."""


def begin_head(
    executor: Executor, plan: ExpertPlan, split: EncodedSplit, earlier: Weights | None = None
) -> Pending[SolvedHead] | None:
    """Start to solve the head, if the plan has one. `earlier` are a head's moments to add to."""
    if plan.head is None:
        return None
    rows, answers = plan.domain.train, plan.domain.answers
    return solve_head(executor, split, rows, answers, plan.head, _scorer(plan), earlier)


def choose(
    context: Context,
    plan: ExpertPlan,
    split: EncodedSplit,
    head: SolvedHead | None,
    lora: Location | None,
) -> Choice:
    """Pick the one with the higher accuracy on unseen rows. `lora` is its training's folder."""
    domain, marks, warnings, why = plan.domain, np.empty(0), list[str](), None
    readout, rows = plan.lora_readout, spread(domain.train, domain.validation, MOST_ANSWERED)
    if lora and len(rows) and not (head and plan.must_be_head):
        held = domain.train.take(rows), split.rows.take(rows.tolist())
        found = validate(
            context, domain.settings, domain.name, trained_expert(lora), readout, *held
        )
        # A JSON answer is right only if all of its fields are.
        marks, right = found.marks, np.floor(found.marks) if readout.schema else found.marks
        readout = replace(
            readout,
            calibration=Calibration.fit(found.evidence, right),
            label_calibration=Calibration.fit(found.field_evidence, found.field_marks),
        )
    by_lora = estimate(marks) if len(marks) else SURE
    if head and len(marks):
        why = (
            f"On held-out rows, the head has {percent(head)} right and the LoRA {marks.mean():.0%}."
        )
    if head and (plan.must_be_head or (lora and estimate(head.marks) >= by_lora)):
        readout = replace(head.readout, choices=plan.choices, renamed=readout.renamed)
        marks, rows = head.marks, head.rows
    if head and head.single_rows:
        warnings.append(_about_single_rows(domain.name, head.single_rows))
    if readout.calibration is None and bool(readout.head) == bool(plan.earlier.head):
        of_labels = readout.label_calibration or plan.earlier.label_calibration
        readout = replace(
            readout, calibration=plan.earlier.calibration, label_calibration=of_labels
        )
    held_out = _held_out(plan, marks, rows) if len(marks) else None
    if not plan.extends:  # The rows of an extension may rightly have mostly one answer.
        warnings += _if_useless(domain.name, held_out)
    return Choice(readout, held_out, warnings, why)


def spread(rows: Rows, mask: np.ndarray, most: int) -> np.ndarray:
    """The positions of at most so many rows of a mask. They are as good as drawn at random."""
    positions = np.flatnonzero(mask)
    return np.sort(positions[np.argsort(rows.prompts[positions], kind="stable")[:most]])


def trained_expert(folder: Location) -> Weights:
    read = partial(read_expert, folder)
    return Weights(checksum(read()), read)


def estimate(marks: np.ndarray) -> float:
    """The accuracy by Laplace's rule, so that four right out of four do not beat 97 out of 100."""
    return float((marks.sum() + 1) / (len(marks) + 2))


def percent(head: SolvedHead) -> str:
    return f"{head.marks.mean():.0%}" if len(head.marks) else "an unknown share"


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


def _about_single_rows(name: str, labels: Sequence[str]) -> str:
    count = "1 answer has" if len(labels) == 1 else f"{len(labels):,} answers have"
    return (
        f"{name}: {count} only one row, such as {labels[0][:80]!r}. Each is learned, so the "
        "release stores that row's feature, but not its text or image."
    )
