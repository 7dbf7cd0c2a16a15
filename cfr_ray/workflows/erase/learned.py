"""Which of a person's requests an agent has learned, as rows that `forget --rows` reads."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from cfr_ray.config.settings import DataSettings
from cfr_ray.config.values import with_values
from cfr_ray.data.checking import Checker
from cfr_ray.data.location import Location
from cfr_ray.data.sources import Source
from cfr_ray.errors import EndedError, NotFoundError
from cfr_ray.feedback.inbox.cases import Case
from cfr_ray.feedback.inbox.rows import row_of
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.feedback.log.lines import Feedback, LoggedRequest
from cfr_ray.heads.ledger import Ledger
from cfr_ray.inference.expert_set import BASE
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.releases import ReleaseReader


@dataclass(frozen=True)
class Row:
    request: LoggedRequest
    answer: str | None = None
    """Without one, `forget --rows` takes out every row that has this prompt."""

    def as_json(self) -> dict[str, Any]:
        return row_of(Case.of(self.request, self.answer))


@dataclass(frozen=True)
class Found:
    domain: Domain | None
    """None where the home cannot tell which domains learned them."""
    rows: Sequence[Row]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The `data.*` settings with which `forget --rows` must read them."""


def write_rows(rows: Sequence[Row], file: Location, log: LogFolder) -> list[Location]:
    """Write the rows with their images beside them, and return every file that was written."""
    written = []
    for name in {name for row in rows for name in row.request.images}:
        if log.image(name).is_file():
            written.append(image := file.parent / "images" / name)
            image.write(log.image(name).read())
    lines = (json.dumps(row.as_json(), ensure_ascii=False) + "\n" for row in rows)
    file.write("".join(lines).encode())
    return [*written, file]


def learned_rows(
    reader: ReleaseReader,
    release: Release,
    log: LogFolder,
    requests: Sequence[LoggedRequest],
    feedback: Sequence[Feedback],
) -> Iterator[Found]:
    """Yield the rows of each domain that learned some of these requests.

    A head's ledger tells exactly. A domain with trained weights may have none, and then every
    correction and every answer of a teacher that it may have learned counts.
    """
    corrected = _corrected(requests, feedback)
    if release.is_export:
        yield from [Found(None, [row for row, _ in corrected])] if corrected else []
        return

    @cache
    def known_to(number: int) -> frozenset[str]:
        """Return the data that a release had learned, which cannot have come from its requests."""
        try:
            domains = reader.release(number).manifest.domains
        except (EndedError, NotFoundError):
            return frozenset()
        return frozenset(each.checksum for domain in domains for each in domain.trainings)

    with tempfile.TemporaryDirectory() as scratch:
        file = Location.of(scratch) / "rows.jsonl"
        write_rows([*map(Row, requests)], file, log)
        prompts = _Prompts(file, requests)
        for domain in release.manifest.domains:
            ledger = Ledger.load(release.head_files(domain))
            if domain.is_trained and len(ledger) < domain.rows:
                trainings = {each.checksum for each in domain.trainings}
                rows = [
                    row
                    for row, named in corrected
                    if named in (None, domain.name, *domain.parts)
                    and trainings - known_to(row.request.release)
                ]
                rows += [Row(each, each.answer) for each in requests if _may_know(domain, each)]
                yield from [Found(domain, rows)] if rows else []
                continue
            taken = set[int]()
            for settings, overrides in _readings(release, domain):
                asked, hashes = prompts.read(settings)
                rows = []
                for request, entries in zip(asked, ledger.find(hashes), strict=True):
                    earlier = known_to(request.release) if entries else ()
                    own = {at for at in entries if ledger.batch(at).training not in earlier} - taken
                    taken |= own
                    # An answer spares the rows that had this prompt before, with another answer.
                    answers = {ledger.taught(at).given for at in own}
                    if own and len(own) == len(entries):
                        answers = {None}
                    rows += [Row(request, answer) for answer in sorted(answers, key=str)]
                yield from [Found(domain, rows, overrides)] if rows else []


def _may_know(domain: Domain, request: LoggedRequest) -> bool:
    """Return whether the teacher answered it within a stretch of the log that was learned."""
    task = request.takeover.task if request.takeover and request.via == "teacher" else None
    spans = (each.logged for each in domain.trainings if each.logged and each.model_labelled)
    is_within = any(first <= request.time <= last for first, last in spans)
    return is_within and task in (domain.name, *domain.parts)


class _Prompts:
    """The hashes of the requests' prompts, which depend on how their rows are read."""

    def __init__(self, file: Location, requests: Sequence[LoggedRequest]) -> None:
        self._source = Source(file)
        self._by_id = {Row(request).as_json()["id"]: request for request in requests}
        self._known: dict[str, tuple[list[LoggedRequest], np.ndarray]] = {}

    def read(self, settings: DataSettings) -> tuple[list[LoggedRequest], np.ndarray]:
        """Return the requests that can be read with these settings, and their hashes."""
        if (key := settings.model_dump_json()) not in self._known:
            rows = Checker(settings).rows([self._source], answers=False)
            ids = [sample.id for sample in rows]
            named = [at for at, each in enumerate(ids) if each in self._by_id]
            self._known[key] = [self._by_id[ids[at]] for at in named], rows.prompts[named]
        return self._known[key]


def _readings(release: Release, domain: Domain) -> Iterator[tuple[DataSettings, dict[str, Any]]]:
    """Yield how `forget --rows` reads for this domain, and then how the inbox's rows are read."""
    data = domain.trainings[0].settings.data.model_copy(update={"holdout": 0.0})
    own = release.manifest.settings.model_copy(update={"data": data})
    yield own.reading, {}
    plain = {
        "data.template": None,
        "data.images": None,
        "data.encoding": "utf-8",
        "data.ignore": "",
    }
    # `--set` cannot remove a column's name, so each gets the key that the inbox writes.
    plain |= {
        f"data.columns.{role}": {"turns": "messages"}.get(role, role) for role in data.columns
    }
    if changes := {k: v for k, v in plain.items() if with_values(own, {k: v}).data != data}:
        yield with_values(own, changes).reading, changes


def _corrected(
    requests: Sequence[LoggedRequest], feedback: Sequence[Feedback]
) -> list[tuple[Row, str | None]]:
    """Return each answer that was ever given to a request, and the domain that it was meant for."""
    by_key = {(request.id, request.index): request for request in requests}
    named = {(said.id, said.index): said.expert for said in feedback if said.expert}
    answers = dict.fromkeys(((said.id, said.index), said.answer) for said in feedback)
    corrected = []
    for key, answer in answers:
        if answer and (request := by_key.get(key)):
            domain = named.get(key, request.takeover.task if request.takeover else request.expert)
            corrected.append((Row(request, answer), None if domain == BASE else domain))
    return corrected
