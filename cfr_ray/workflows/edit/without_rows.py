"""A head's domain as it would be had it never learned some rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from cfr_ray.config.command_line import cfr_command
from cfr_ray.data.labels import OUT_OF_SCOPE, key_of, labels_in
from cfr_ray.data.rows import Rows
from cfr_ray.errors import InputError
from cfr_ray.evaluation.record import Record
from cfr_ray.heads.ledger import Ledger, Taught
from cfr_ray.heads.moments import HeadMoments
from cfr_ray.registry.manifest import Domain, Release, StoredCorrections, StoredTraining
from cfr_ray.routing.moments import Features, dump_moments, load_moments, take
from cfr_ray.routing.pins import dump_pins, load_pins, same_rows
from cfr_ray.stages.store import History, NewExpert, store_domain
from cfr_ray.stages.unlearn import head_without, router_without


def entries_of(ledger: Ledger, rows: Rows) -> list[list[int]]:
    """For each row, its entries. A row with an answer has only those that taught that answer."""

    def labels(answer: str | None) -> set[str]:
        return {*map(key_of, labels_in(answer or ""))}

    def agrees(taught: Taught, answers: Sequence[str]) -> bool:
        return not (answers and taught.given) or labels(answers[0]) in map(labels, taught)

    pairs = zip(ledger.find(rows.prompts), rows, strict=True)
    return [[at for at in found if agrees(ledger.taught(at), row.answers)] for found, row in pairs]


@dataclass(frozen=True)
class WithoutRows:
    base: Release
    domain: Domain
    rows: Rows

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger.load(self.base.head_files(self.domain))

    @cached_property
    def entries(self) -> list[list[int]]:
        return entries_of(self.ledger, self.rows)

    @cached_property
    def owners(self) -> dict[int, int]:
        """From each entry that goes to its row. A row that was learned twice has two."""
        return {at: row for row, found in enumerate(self.entries) for at in found}

    @property
    def is_complete(self) -> bool:
        """Whether the ledger has every row that the domain has learned."""
        return len(self.ledger) >= self.domain.rows

    def store(self, features: Features) -> Domain:
        """`features` are those of `rows`."""
        base, domain = self.base, self.domain
        positions, rows = np.array([*self.owners.items()]).T
        gone, features = self.ledger.take(positions), take(features, rows)
        head, files = HeadMoments.load(base.head_files(domain)), base.moments(domain).read()
        assert head is not None
        with threadpool_limits(1):
            head = head_without(head, gone, features)
            if not set(head.answers) - {OUT_OF_SCOPE}:
                command = cfr_command("forget", domain.name)
                raise InputError(f"That leaves no row to answer. Run: {command}")
            readout = replace(base.readout(domain), head=head.solve())
            moments, ledger = router_without(load_moments(files), self.ledger, positions, features)
        pins = self._pins_left(load_pins(files), features)
        routing = dump_moments(moments) | dump_pins([pins])
        held_out = domain.held_out and domain.held_out.model_copy(update={"is_current": False})
        expert = NewExpert(None, readout, routing, held_out, head.dump() | ledger.dump())
        counts = Counter(self.ledger.batch(at).training for at in positions)
        trainings = tuple(self._training(each, counts[each.checksum]) for each in domain.trainings)
        history = replace(History.of(domain), rows=domain.rows - len(gone), trainings=trainings)
        return store_domain(base.artifacts, domain.name, expert, history, classifies=False)

    def _pins_left(self, pins: Features, features: Features) -> Features:
        """A row keeps its pin if only its first answer goes, and the correction of it stays."""
        if not pins:
            return pins
        corrections = {each.checksum for each in self.domain.trainings if each.corrections}
        copies = self.ledger.find(self.rows.prompts)
        unpins = [
            self.ledger.batch(at).training in corrections or copies[row] == self.entries[row]
            for at, row in self.owners.items()
        ]
        return take(pins, np.flatnonzero(~same_rows(features, pins)[unpins].any(0)))

    def _training(self, training: StoredTraining, count: int) -> StoredTraining:
        stored = training.corrections
        if count and stored and stored.kept:
            stored = self._corrections_left(stored, stored.kept)
        changes = {"forgotten": training.forgotten + count, "corrections": stored}
        return training.model_copy(update=changes)

    def _corrections_left(self, stored: StoredCorrections, kept: str) -> StoredCorrections:
        """`--replace` makes these again, so the rows must go from them too."""
        files = self.base.artifacts.read(kept, f"the corrections of {self.domain.name}")
        ledger = Ledger.load(files)
        gone = [at for found in entries_of(ledger, self.rows) for at in found]
        left = np.setdiff1d(np.arange(len(ledger)), gone)
        record, ledger = Record.load(files, files).take(left), ledger.take(left)
        files = record.dump_features() | record.dump_answers() | ledger.dump()
        answers = [each[0] for each in record.references]
        taught = {*answers, *(label for answer in answers for label in labels_in(answer))}
        added = stored.new_answers and tuple(filter(taught.__contains__, stored.new_answers))
        kept = self.base.artifacts.write(files)
        return StoredCorrections(rows=len(left), new_answers=added, kept=kept)
