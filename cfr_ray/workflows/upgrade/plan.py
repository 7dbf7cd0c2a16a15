"""What an upgrade will do with each domain, decided before anything is learned."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.values import with_values
from cfr_ray.data.finding import find_files
from cfr_ray.data.location import Location
from cfr_ray.data.sources import DomainFiles
from cfr_ray.errors import DataError
from cfr_ray.registry.manifest import Domain, Release, StoredTraining
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.read import checking
from cfr_ray.workflows.upgrade.carried_head import CarriedHead
from cfr_ray.workflows.upgrade.settings import UpgradeSettings


@dataclass(frozen=True)
class UpgradeRequest:
    release: int | str
    settings: RequestedSettings
    given: Sequence[tuple[str, DomainFiles]]
    """An extended domain's name may come several times."""
    without: Sequence[str]
    skip_bad_rows: bool


@dataclass(frozen=True)
class Part:
    """One body of a domain's data."""

    past: StoredTraining
    files: DomainFiles
    values: dict[str, Any]
    """Its settings, on top of the new agent's defaults."""
    checksum: str = ""
    """Like `rows`, known once it is checked."""
    rows: int = 0


@dataclass
class DomainPlan:
    """`parts` are learned in turn, or `head` is carried, or nothing is done."""

    source: Release
    old: Domain
    known: Domain | None
    """What an earlier run left in the new agent."""
    settings: UpgradeSettings
    parts: list[Part] = field(default_factory=list)
    head: CarriedHead | None = None
    notes: list[str] = field(default_factory=list)
    refusal: str | None = None
    _given: bool = False
    _gone: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.old.name

    @property
    def is_begun(self) -> bool:
        """Whether the new agent has learned some of its rows. A carried head gives way to data."""
        return self.known is not None and not all(t.carried for t in self.known.trainings)

    def locate(self, request: UpgradeRequest) -> None:
        """Find its files, without reading them."""
        given = [files for name, files in request.given if name == self.name]
        if self.name in request.without:
            self.notes += [] if self.known else ["It is left out, as --without asks."]
            return
        if (
            self.known
            and self.is_begun
            and len(self.known.trainings) >= len(given or self.old.trainings)
        ):
            return
        self._given = bool(given)
        pasts = (
            self.old.trainings
            if len(given) in (0, len(self.old.trainings))
            else [self.old.trainings[-1]] * len(given)
        )
        for at, past in enumerate(pasts):
            try:
                files = given[at] if given else _find(past)
            except DataError as error:
                self._gone.append(str(error))
                continue
            self.parts.append(Part(past, files, self.settings.values_for(self.name, past.settings)))
        self._make_up_for_gone_data()

    def check(self, context: Context, *, skip_bad_rows: bool) -> None:
        """Read its rows as the new agent will. Raises `DataError` with their problems."""
        read, gone = dict[str, Part](), len(self._gone)
        for part in filter(None, [self._read(context, p, skip_bad_rows) for p in self.parts]):
            if part.checksum in read and not self._given:
                self._gone.append(f"{part.files.location}: its earlier rows were overwritten.")
            read[part.checksum] = part
        self.parts = list(read.values())
        if len(self._gone) > gone:
            self._make_up_for_gone_data()
        if self.known and self.is_begun:
            learned = {training.checksum for training in self.known.trainings}
            left = [part for part in self.parts if part.checksum not in learned]
            self.parts = left if learned <= read.keys() else []
        if self.parts or self.is_begun:
            self._note_changed_rows()
        if self.parts and self.old.parts:
            self.notes.append(
                f"It was merged from {', '.join(self.old.parts)}, whose names the new agent will "
                "not know. Their data is learned in turn, so a LoRA may forget the first. To keep "
                "both, upgrade the --release before the merge, and merge again."
            )
        self._note_settings()

    def _read(self, context: Context, part: Part, skip_bad_rows: bool) -> Part | None:
        settings = with_values(self.settings.defaults, part.values)
        with checking(context, settings, self.name) as checker:
            train, test = checker.domain(part.files)
        if not len(train) and not self._given:
            problem = checker.problems.texts()[0].partition("\n")[0]
            self._gone.append(f"{part.files.location}: no row can be used. {problem}")
            return None
        # If the good rows are those that were learned, the bad ones were skipped then too.
        same_tests = not len(test) or test.checksum in {each.checksum for each in self.old.tests}
        as_before = train.checksum == part.past.checksum and same_tests
        checker.insist(skip_bad_rows=skip_bad_rows or as_before)
        return replace(part, checksum=train.checksum, rows=len(train))

    def _make_up_for_gone_data(self) -> None:
        """A head covers all of the domain's rows, so it is preferred to some of its data."""
        if not self._gone or self.is_begun:
            return
        head = CarriedHead.of(self.source, self.old, self.settings.defaults)
        whole = "Some of its data" if self.parts else "Its data"
        gone = f"{whole} is gone ({'; '.join(text.rstrip('.') for text in self._gone)})"
        advice = self._advice()
        if head and not head.obstacle:
            self.head, self.parts = None if self.known else head, []
            lora = ", and its LoRA is not" if self.old.is_trained else ""
            fate = f"Its head and routing are carried over{lora}"
        elif self.parts:
            fate = "It is learned from the rest"
        elif head:
            self.refusal = (
                f"{self.name}: {gone}, and its head cannot be carried over: {head.obstacle}. "
                f"Change that setting, pass {advice}, or pass --without {self.name} to go on."
            )
            return
        else:
            fate = "It has no head that fits another backbone, so it is left out"
        self.notes = [f"{gone}. {fate}. To learn all of it, add {advice} to this command."]

    def _advice(self) -> str:
        found = {part.past.uri for part in self.parts}
        uris = [past.uri for past in self.old.trainings]
        places = (
            u if u in found and u not in uris[at + 1 :] else "DATA" for at, u in enumerate(uris)
        )
        return shlex.join(f"{self.name}={place}" for place in places)

    def _note_changed_rows(self) -> None:
        checksums, rows = {part.checksum for part in self.parts}, sum(p.rows for p in self.parts)
        if self.known and self.is_begun:
            checksums |= {training.checksum for training in self.known.trainings}
            rows += self.known.rows
        if checksums != {training.checksum for training in self.old.trainings}:
            self.notes.append(
                "Its training rows differ from those that it was learned from: "
                f"{rows:,} now, and {self.old.rows:,} then."
            )

    def _note_settings(self) -> None:
        for past in (part.past for part in self.parts):
            if past.enrolled:
                self.notes.append(
                    "Its adapter was enrolled, and is not carried over. Its expert is trained on "
                    "the rows that taught the router, which may be too few."
                )
            if past.settings_lost:
                self.notes.append(
                    "The release with its training settings has ended, so it gets the agent's "
                    f"defaults. Give others with --set domains.{self.name}.train.KEY=VALUE."
                )
            if replaced := self.settings.replaced(self.name, past.settings):
                own = ", ".join(f"{key}={value}" for key, value in replaced.items())
                self.notes.append(f"--config replaces its own {own}. --set can keep them.")
        self.notes = list(dict.fromkeys(self.notes))


def _find(past: StoredTraining) -> DomainFiles:
    location = Location.of(past.uri)
    if past.is_edited:
        raise DataError(
            f"{location} would teach again what `relabel` or `forget --rows` has undone"
        )
    if location.scheme == "python":
        raise DataError("its rows were passed from Python, and no copy is kept")
    return find_files(location)
