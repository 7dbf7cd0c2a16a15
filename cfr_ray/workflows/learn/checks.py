"""Everything that can refuse a `learn`, done before anything trains."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.config.values import with_values
from cfr_ray.data.advice import for_domain
from cfr_ray.data.checking import Checker
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import DomainFiles, Sources
from cfr_ray.errors import DataError, InputError
from cfr_ray.heads.ledger import Ledger
from cfr_ray.heads.training_labels import TrainingLabels
from cfr_ray.registry.artifacts import checksum
from cfr_ray.registry.manifest import Domain, Release, StoredTraining
from cfr_ray.routing.moments import PackedMoments
from cfr_ray.routing.router import kind_of, require_view
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.read import checking, warnings_of
from cfr_ray.workflows.call_settings import CallSettings, with_known_reading
from cfr_ray.workflows.learn.flags import LearnFlags
from cfr_ray.workflows.learn.objects import ObjectAnswers, with_fields_scorer

_MOST_VALIDATION_ROWS = 1000


@dataclass(frozen=True)
class CheckedDomain:
    name: str
    settings: Settings
    files: DomainFiles
    train: Rows
    test: Rows
    skipped_rows: Mapping[str, int]
    test_sources: Sources
    usage: Usage
    corrects: bool = False
    """Whether its rows are corrections to a known domain."""
    objects: ObjectAnswers = ObjectAnswers()

    @cached_property
    def answers(self) -> TrainingLabels:
        if not self.settings.spec.has_heads:
            return TrainingLabels((), np.full(len(self.train), -1))
        several = self.settings.data.lists == "labels"
        return TrainingLabels.of(self.train, len(self.train), several=several)

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.of(self.train.checksum, self.train.prompts, self.answers.of_rows())

    @property
    def refits(self) -> bool:
        """Whether a new LoRA trains a second time, on all rows, once its steps are chosen.

        That gained on text. With images it did not, and it takes far longer there.
        """
        is_small = len(self.train) <= self.settings.train.refit_rows
        return is_small and bool(self.validation.any()) and not self.train.has_images

    @property
    def to_fit(self) -> np.ndarray:
        """A mask of the rows that a LoRA trains on."""
        return np.asarray(~self.validation & ~self.train.out_of_scope)

    @cached_property
    def validation(self) -> np.ndarray:
        """A mask of the training rows that are held out. It is empty rather than one row."""
        rows = len(self.train)
        share = min(self.settings.train.validation, _MOST_VALIDATION_ROWS / rows)
        holds = share * rows >= 1.5 and not self.corrects
        held = self.train.held_out(share) if holds else np.zeros(rows, bool)
        # The rows of one image may be most of the domain.
        held &= held.mean() <= min(2 * share + 0.1, 0.6)
        in_scope = ~self.train.out_of_scope
        return np.asarray(held & in_scope & (in_scope & ~held).any())

    @property
    def views(self) -> frozenset[str]:
        views = self.settings.spec.views
        return views if self.train.has_images else views - {"image"}

    @property
    def digest(self) -> str:
        """It is the same for any call that would train the same expert."""
        return digest_of(self.train.checksum, self.settings.of_domain.recipe)

    def is_in(self, known: Domain | None, flags: LearnFlags) -> bool:
        """Whether learning it again would change nothing."""
        if known is None:
            return False
        if not flags.replace:
            whole = (each for each in known.trainings if not (flags.extend and each.forgotten))
            return any(self._is(training, known, flags) for training in whole)
        if any(training.is_edited for training in known.trainings):
            return False
        first, *later = known.trainings
        would_be_kept = self.settings.train.corrections and all(each.corrections for each in later)
        same = first.comparable and not first.carried and self._is(first, known, flags)
        return same and bool(would_be_kept or not later)

    def is_all_of(self, known: Domain) -> bool:
        """Whether these are the only rows that the domain has learned."""
        return [training.checksum for training in known.trainings] == [self.train.checksum]

    def _is(self, training: StoredTraining, known: Domain, flags: LearnFlags) -> bool:
        if training.checksum != self.train.checksum or training.carried:
            return False
        if flags.adapter or training.enrolled:
            return training.enrolled and checksum(flags.adapter or {}) == known.weights
        same_settings = training.settings.recipe == self.settings.of_domain.recipe
        return same_settings or not training.comparable

    def tests_differ_from(self, known: Domain) -> bool:
        stored = {(test.checksum, test.data.scorer) for test in known.tests}
        return (
            bool(len(self.test)) and (self.test.checksum, self.settings.data.scorer) not in stored
        )


def check_domains(
    context: Context, located: Mapping[str, DomainFiles], call: CallSettings, flags: LearnFlags
) -> list[CheckedDomain]:
    """Return the domains, or raise with the problems of all of them."""
    domains, warnings, refusals = [], list[str](), []
    for name, settings in call.by_domain(located).items():
        files = located[name]
        known = call.start.manifest.domain(name) if call.start else None
        settings = with_known_reading(settings, known, call.requested, name, lists=flags.extend)
        old = known if flags.extend else None
        most = min(settings.train.corrections, old.rows) if old else 0
        checker, train, test = _read(context, name, settings, files, old)
        is_stored = not call.requested.sets("data.holdout", name)
        if settings.data.holdout and is_stored and 0 < len(train) + len(test) <= most:
            settings = with_values(settings, {"data.holdout": 0})  # Every correction is learned.
            checker, train, test = _read(context, name, settings, files, old)
        try:
            checker.insist(skip_bad_rows=flags.skip_bad_rows)
        except DataError as error:
            refusals.append(for_domain(str(error), name, located))
        warnings += warnings_of(checker, name, located)
        objects = ObjectAnswers.of(train) if settings.spec.has_heads else ObjectAnswers()
        domains.append(
            CheckedDomain(
                name,
                with_fields_scorer(settings, objects, call.requested, name),
                files,
                train,
                test,
                checker.problems.bad_rows,
                checker.test_sources,
                checker.usage,
                corrects=len(train) <= most,
                objects=objects,
            )
        )
    if refusals:
        raise DataError("\n".join(refusals))
    context.progress.warn(warnings)
    return domains


def _read(
    context: Context, name: str, settings: Settings, files: DomainFiles, extended: Domain | None
) -> tuple[Checker, Rows, Rows]:
    with checking(context, settings, name) as checker:
        tested = bool(extended and extended.tests)
        return checker, *checker.domain(files, is_whole=not extended, is_tested=tested)


def refuse_missing_view(
    domains: Sequence[CheckedDomain], call: CallSettings, flags: LearnFlags
) -> None:
    """Refuse a router that reads a view which a new or an earlier domain does not have."""
    settings, start = call.common, call.start
    if kind_of(settings.router).required_view() is None:
        return
    views = {domain.name: domain.views for domain in domains}
    if start:
        rerouted = settings.router != start.manifest.settings.router
        for known in start.manifest.domains:
            if flags.extend if known.name in views else rerouted:
                stored = PackedMoments(start.moments(known).read())
                views[known.name] = views.get(known.name, frozenset()).union(stored)
    for name, found in views.items():
        require_view(settings.router, name, found)


def refuse_conflict(domain: CheckedDomain, base: Release | None, flags: LearnFlags) -> None:
    """Refuse rows for a known domain, unless the flags say what to do with them."""
    known = base.manifest.domain(domain.name) if base else None
    if known is None:
        if base and (into := base.manifest.merged_into.get(domain.name)):
            raise InputError(
                f"{domain.name} was merged into {into}. Add rows to that with {into}=DATA "
                "--extend, or choose another name with NAME=DATA."
            )
        if flags.extend:
            raise InputError(f"{domain.name} is not learned yet, so it cannot be extended.")
        return
    if domain.is_in(known, flags) or flags.replace:
        return
    same_rows = domain.train.checksum in {training.checksum for training in known.trainings}
    if same_rows:
        raise InputError(
            f"{domain.name} is already learned from these rows, with other training settings. "
            "Pass --replace to train it again."
        )
    if not flags.extend:
        raise InputError(
            f"{domain.name} is already learned from other data ({known.trainings[-1].uri}) than "
            f"{domain.files.location} holds now. Pass --replace to train it afresh, --extend to "
            "add this data, or choose another name with NAME=DATA."
        )


def digest_of(*parts: object) -> str:
    """A short name for these values, for a folder in the cache."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
