"""What a domain's expert will be made of, decided from its rows before any is encoded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cfr_ray.errors import DataError, InputError
from cfr_ray.evaluation.record import Record
from cfr_ray.heads.head import HeadMoments
from cfr_ray.heads.readout import Readout
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.routing.moments import FEWEST_ROWS_A_SUM
from cfr_ray.routing.router import kind_of
from cfr_ray.stages.answer import TestSet
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.workflows.learn.checks import CheckedDomain
from cfr_ray.workflows.learn.flags import LearnFlags


@dataclass(frozen=True)
class ExpertPlan:
    domain: CheckedDomain
    trains: bool
    in_head: Sequence[int] | None = None
    """If a head is solved: the positions of the answers that it gets."""
    must_be_head: bool = False
    choices: tuple[str, ...] = ()
    """The closed set that its LoRA is held to, if any."""
    enrols: bool = False
    earlier: Readout = field(default_factory=Readout)
    """Of the domain that is extended."""

    @property
    def uses_backbone(self) -> bool:
        router = self.domain.settings.router
        images = self.domain.train.has_images or self.domain.test.has_images
        for_views = router.needs_backbone(images=images) or kind_of(router).reads_prompt
        return self.trains or self.enrols or for_views


@dataclass(frozen=True)
class EncodedDomain:
    plan: ExpertPlan
    train: EncodedSplit
    test: EncodedSplit

    @property
    def domain(self) -> CheckedDomain:
        return self.plan.domain

    def as_test_set(self) -> TestSet:
        """Its training rows, to ask them of a release."""
        rows = self.train.rows if self.plan.uses_backbone else self.domain.train
        return TestSet(Record.of(self.train.features(), self.domain.train), lambda: rows)


def plan_expert(domain: CheckedDomain, base: Release | None, flags: LearnFlags) -> ExpertPlan:
    """Raises InputError for a head that cannot be solved."""
    if flags.adapter:
        return ExpertPlan(domain, trains=False, enrols=True)
    if base and flags.extend:
        return _extension(domain, base, base.require_domain(domain.name))
    asked, answers = domain.settings.expert, domain.answers
    solves = asked.kind == "head" or (asked.kind == "auto" and answers.suits_a_head())
    if solves and len(answers.with_sums()) < 2:
        raise DataError(
            f"{domain.name}: a head needs two answers with {FEWEST_ROWS_A_SUM} rows or more "
            f"each. Add rows, or pass --set domains.{domain.name}.expert.kind=auto to train."
        )
    return ExpertPlan(
        domain,
        trains=asked.kind != "head",
        in_head=answers.with_sums() if solves else None,
        must_be_head=asked.kind == "head",
        choices=answers.names if asked.closed and answers.is_closed else (),
    )


def _extension(domain: CheckedDomain, base: Release, old: Domain) -> ExpertPlan:
    """A head that serves the domain goes on serving it: validation has none of the old rows."""
    asked, answers = domain.settings.expert, domain.answers
    head = HeadMoments.load(base.moments(old).read()) if asked.kind != "lora" else None
    only_head = asked.kind == "head" or not old.is_trained
    if only_head and head is None:
        raise InputError(
            f"{domain.name} has no {'head' if old.is_trained else 'LoRA'} to extend. Pass "
            f"--set domains.{domain.name}.expert.kind=auto, or --replace with all of its rows."
        )
    earlier, by_head = base.readout(old), bool(head and (only_head or old.by_head))
    new = answers.beyond(earlier.choices)
    in_head: Sequence[int] | None = None
    if domain.corrects:  # Every corrected answer counts, and only what serves the domain changes.
        trains, stays_closed = not by_head, bool((answers.labels >= 0).all())
        in_head = range(len(answers.names)) if head else None
    else:
        trains = not only_head
        stays_closed = answers.are_labels and (
            answers.is_closed or len(new) <= len(earlier.choices)
        )
        if head and (only_head or answers.suits_a_head(head.answers)):
            in_head = answers.with_sums(head.answers)
    choices = (*earlier.choices, *new) if earlier.choices and asked.closed and stays_closed else ()
    return ExpertPlan(domain, trains, in_head, by_head, choices, earlier=earlier)
