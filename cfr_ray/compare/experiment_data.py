"""The rows of one `compare`, which all of its methods share. Each is encoded when first needed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cfr_ray.compare.baselines.base import Form, HeldOut, Part
from cfr_ray.config.settings import Settings
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample_blocks import write_block
from cfr_ray.data.weights import Files
from cfr_ray.errors import InputError
from cfr_ray.evaluation.record import Record
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.scoring import read_record
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.answer import TestSet
from cfr_ray.stages.encode import Split, encode
from cfr_ray.stages.encoded_rows import EncodedRows
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.stages.reduce import chunks, reduce_moments
from cfr_ray.workflows.learn.checks import CheckedDomain
from cfr_ray.workflows.learn.flags import LearnFlags

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_VALIDATION_SHARE, _MOST_VALIDATION_ROWS = 0.2, 1000
_ROWS_A_BLOCK = 1024


@dataclass(frozen=True)
class ScoredRows:
    """Test or validation rows, as a baseline sees them and as the stages do."""

    held_out: HeldOut
    rows: Rows
    answers: TestSet


class ExperimentData:
    def __init__(
        self,
        context: Context,
        settings: Settings,
        domains: Sequence[CheckedDomain],
        descriptions: Mapping[str, str | None],
        release: Release | None,
        folder: Location,
        *,
        validates: bool,
    ) -> None:
        """A domain that `release` learned from the same rows and settings is taken from it."""
        self.context, self.settings, self.release, self.folder = context, settings, release, folder
        self.domains: dict[str, CheckedDomain] = {}
        self._given_descriptions = descriptions
        self._rows: dict[tuple[str, str], Rows] = {}
        self._scored: dict[str, ScoredRows] = {}
        self._in_forms: dict[tuple[str, str], list[tuple[dict[int, int], EncodedRows]]] = {}
        for domain in domains:
            if validates:
                domain, self._rows[domain.name, VALIDATION] = _with_validation_rows(domain)
            self.domains[domain.name] = domain
            self._rows |= {(domain.name, TRAIN): domain.train, (domain.name, TEST): domain.test}

    @cached_property
    def descriptions(self) -> list[str]:
        for name, description in self._given_descriptions.items():
            if not description:
                self.context.progress.note(
                    f"Warning: the prompted router knows {name} by its name alone. Describe it "
                    f"with --set domains.{name}.data.description=TEXT."
                )
        return [description or name for name, description in self._given_descriptions.items()]

    def known(self, name: str) -> Domain | None:
        known = self.release.manifest.domain(name) if self.release else None
        rows = self.domains[name]
        if known is None or known.trainings[0].is_edited:
            return None
        return known if rows.is_all_of(known) and rows.is_in(known, LearnFlags()) else None

    def training_rows(self, name: str) -> Rows:
        domain = self.domains[name]
        return domain.train.take(np.flatnonzero(~domain.validation))

    def training_split(self, name: str) -> EncodedSplit:
        """With the validation rows that the agent's settings hold out."""
        return self._encoded[name, TRAIN]

    def moments(self, name: str) -> Files:
        if self.release and (known := self.known(name)):
            return self.release.moments(known).read()

        def reduce() -> Files:
            return (
                reduce_moments(
                    self.context.executor,
                    self.training_split(name),
                    self.domains[name].train,
                    embedded=self.settings.router.embedded_views,
                    labels=self.domains[name].answers.labels,
                )
                .result()
                .moments
            )

        return cache.once(self.folder / f"{name}.moments", reduce)

    def encoded(self, part: Part) -> EncodedRows:
        rows = self.training_rows(part.domain)
        positions = range(len(rows)) if part.positions is None else part.positions
        if part.form:
            return self._in_form(part.form, part.domain, TRAIN, rows, positions)
        fitted = np.flatnonzero(~self.domains[part.domain].validation)
        return self.training_split(part.domain).rows.take(fitted[list(positions)].tolist())

    def scored(self, name: str, split: str) -> ScoredRows:
        """Validation rows are scored only after the last stage."""
        if (key := f"{name}.{split}") not in self._scored:
            record, names = self._record(name, split), list(self.domains)
            stages = range(names.index(name) if split == TEST else len(names) - 1, len(names))
            kept = self.folder / f"{key}.answers"
            answers = TestSet(record, lambda: self._encoded[name, split].rows, kept)
            held_out = HeldOut(key, name, record.features, stages)
            self._scored[key] = ScoredRows(held_out, self._rows[name, split], answers)
        return self._scored[key]

    def rows_of(self, held_out: HeldOut) -> Rows:
        return self._scored[held_out.name].rows

    def encoded_to_answer(self, scored: ScoredRows, form: Form | None) -> EncodedRows:
        domain, rows = scored.held_out.domain, scored.rows
        split = scored.held_out.name.removeprefix(f"{domain}.")
        if form:
            return self._in_form(form, domain, split, rows, range(len(rows)))
        return self._encoded[domain, split].rows

    def _record(self, name: str, split: str) -> Record:
        known, rows = self.known(name), self._rows[name, split]
        same = [test for test in known.tests if test.checksum == rows.checksum] if known else []
        if self.release and same:
            return read_record(self.release, name, same[0])
        return cache.once(
            self.folder / f"{name}.{split}.record",
            lambda: Record.of(self._encoded[name, split].features(), rows),
        )

    @cached_property
    def _encoded(self) -> dict[tuple[str, str], EncodedSplit]:
        splits = [Split(rows, split == TRAIN) for (_, split), rows in self._rows.items()]
        encoded = encode(self.context, self.settings, "Encoding", splits, verify=True, trains=True)
        return dict(zip(self._rows, encoded, strict=True))

    def _in_form(
        self, form: Form, domain: str, split: str, rows: Rows, positions: Sequence[int]
    ) -> EncodedRows:
        """From an earlier encoding that has all of these rows, or else from a new one."""
        made = self._in_forms.setdefault((f"{domain}.{split}", form.name), [])
        for places, encoded in made:
            if places.keys() >= set(positions):
                return encoded.take([places[position] for position in positions])
        rewritten = self._rewritten(form, domain, rows.take(list(positions)))
        splits = [Split(rewritten, split == TRAIN, encoder=form.encoder)]
        (new,) = encode(self.context, self.settings, f"{domain}: encoding again", splits)
        made.append(({position: at for at, position in enumerate(positions)}, new.rows))
        return new.rows

    def _rewritten(self, form: Form, domain: str, rows: Rows) -> Rows:
        folder, index = self.context.scratch / os.urandom(8).hex(), rows.index.copy()
        blocks = [
            write_block([form.rewrite(domain, each) for each in rows.take(part)], folder / str(at))
            for at, part in enumerate(chunks(range(len(rows)), _ROWS_A_BLOCK))
        ]
        index["block"], index["position"] = np.divmod(np.arange(len(rows)), _ROWS_A_BLOCK)
        return replace(rows, index=index, blocks=blocks)


def _with_validation_rows(domain: CheckedDomain) -> tuple[CheckedDomain, Rows]:
    """Those of its settings. If it has none, some are taken out of its training rows."""
    if domain.validation.any():
        return domain, domain.train.take(np.flatnonzero(domain.validation))
    rest, held = domain.train.hold_out(
        min(_VALIDATION_SHARE, _MOST_VALIDATION_ROWS / len(domain.train))
    )
    if not len(held):
        raise InputError(
            f"{domain.name}: too few distinct rows to hold some out for choosing a learning rate. "
            "Add rows, or give --learning-rates one rate."
        )
    return replace(domain, train=rest), held
