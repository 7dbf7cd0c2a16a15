"""What a domain's expert will be made of, decided from its rows before any is encoded."""

from dataclasses import dataclass, field
from functools import cached_property

from cfr_ray.data.labels import key_of
from cfr_ray.errors import DataError, InputError
from cfr_ray.evaluation.record import Record
from cfr_ray.extraction.schema import dumped
from cfr_ray.heads.features import WAVES
from cfr_ray.heads.head import HeadKind
from cfr_ray.heads.moments import described_head
from cfr_ray.heads.readout import Readout
from cfr_ray.heads.training_labels import MOST_ANSWERS
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.routing.router import kind_of
from cfr_ray.stages.answer import TestSet
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.stages.heads import SolvedHead
from cfr_ray.workflows.learn.checks import CheckedDomain
from cfr_ray.workflows.learn.flags import LearnFlags


@dataclass(frozen=True)
class ExpertPlan:
    domain: CheckedDomain
    trains: bool
    head: HeadKind | None = None
    """The head to solve, if any."""
    must_be_head: bool = False
    choices: tuple[str, ...] = ()
    """The closed set that its LoRA is held to, if any."""
    enrols: bool = False
    earlier: Readout = field(default_factory=Readout)
    """Of the domain that is extended."""
    extends: bool = False
    may_train: bool = False
    """Whether it is left to the head's accuracy, and a trial, if a LoRA trains."""

    @cached_property
    def lora_readout(self) -> Readout:
        """What its LoRA is held to. A label that is taught again loses its `relabel`."""
        taught, objects = {*map(key_of, self.domain.answers.distinct)}, self.domain.objects
        pairs = self.earlier.renamed.items()
        renamed = {
            old: new for old, new in pairs if old in self.choices and key_of(old) not in taught
        }
        schema = objects.extending(self.earlier.schema) if self.extends else objects.schema
        is_held = self.domain.settings.expert.closed and not (self.choices or self.enrols)
        return Readout(
            choices=self.choices, renamed=renamed, schema=dumped(schema) if is_held else None
        )

    @property
    def warnings(self) -> list[str]:
        name, others = self.domain.name, self.domain.objects.others
        if self.earlier.schema and others and not self.lora_readout.schema:
            return [
                f"{name}: the answer of {others[0]} is no JSON object, so its schema is dropped."
            ]
        if self.trains and self.lora_readout.schema and others:
            return [
                f"{name} answers only with JSON objects, so it can never give the answers of "
                f"{len(others):,} rows: {'; '.join(others[:5])}. Fix them, or pass "
                f"--set domains.{name}.expert.closed=false to let it write freely."
            ]
        return []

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
    head: SolvedHead | None = None
    """If it was solved in order to decide on a LoRA."""

    @property
    def domain(self) -> CheckedDomain:
        return self.plan.domain

    def as_test_set(self) -> TestSet:
        """Its training rows, to ask them of a release."""
        rows = self.train.rows if self.plan.uses_backbone else self.domain.train
        return TestSet(Record.of(self.train.features(), self.domain.train), lambda: rows)


def plan_expert(domain: CheckedDomain, base: Release | None, flags: LearnFlags) -> ExpertPlan:
    """Raises InputError for a head that cannot be solved."""
    if base and flags.extend:
        return _extension(domain, base, base.require_domain(domain.name))
    if domain.train.out_of_scope.all():
        raise DataError(f"{domain.name}: every training row is out of scope. Add rows to answer.")
    if flags.adapter:
        return ExpertPlan(domain, trains=False, enrols=True)
    asked, answers = domain.settings.expert, domain.answers
    solves = asked.kind == "head" or (asked.kind == "auto" and answers.suits_a_head())
    if solves and len(answers.distinct) < 2:
        raise DataError(
            f"{domain.name}: a head needs from 2 to {MOST_ANSWERS:,} different answers. Change the "
            f"rows, or pass --set domains.{domain.name}.expert.kind=auto to train."
        )
    kind = HeadKind(WAVES if domain.settings.router.text_embedder else 0, answers.several)
    return ExpertPlan(
        domain,
        trains=not solves,
        head=kind if solves else None,
        must_be_head=asked.kind == "head",
        choices=answers.distinct if asked.closed and answers.is_closed else (),
        may_train=solves and asked.kind == "auto",
    )


def _extension(domain: CheckedDomain, base: Release, old: Domain) -> ExpertPlan:
    """A head that serves the domain goes on serving it: validation has none of the old rows."""
    asked, answers = domain.settings.expert, domain.answers
    head = described_head(base.head_files(old)) if asked.kind != "lora" else None
    only_head = asked.kind == "head" or not old.is_trained
    if only_head and head is None:
        raise InputError(
            f"{domain.name} has no {'head' if old.is_trained else 'LoRA'} to extend. Pass "
            f"--set domains.{domain.name}.expert.kind=auto, or --replace with all of its rows."
        )
    earlier, by_head = base.readout(old), bool(head and (only_head or old.by_head))
    if head and by_head and answers.several and not head[0].several:
        raise InputError(
            f"{domain.name} gives one label to a row, and these rows have lists of labels. Pass "
            "--replace with all of its rows."
        )
    new, teaches = answers.beyond(earlier.choices), not domain.train.out_of_scope.all()
    if domain.corrects:  # Every corrected answer counts, and only what serves the domain changes.
        trains, stays_closed, solves = not by_head, bool((answers.labels >= 0).all()), True
    else:
        trains = not only_head
        stays_closed = answers.are_labels and (
            answers.is_closed or len(new) <= len(earlier.choices)
        )
        solves = bool(head and (only_head or answers.suits_a_head(head[1])))
        if only_head and not (answers.labels >= 0).any():
            raise DataError(f"{domain.name} has only a head, and these answers are no labels.")
    choices = (*earlier.choices, *new) if earlier.choices and asked.closed and stays_closed else ()
    kind = head[0] if head and solves else None
    return ExpertPlan(
        domain, trains and teaches, kind, by_head, choices, earlier=earlier, extends=True
    )
