"""Answering the test rows that a record lacks, so that no (row, expert) is ever computed twice."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from cfr_ray.cluster import ray_session
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.engine import Engine, Knowledge, Request
from cfr_ray.evaluation.record import Record
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.encoded_rows import EncodedRows
from cfr_ray.pipeline.pool import stream
from cfr_ray.progress import Progress
from cfr_ray.registry.manifest import Release, StoredTest
from cfr_ray.registry.scoring import answer_key, read_record
from cfr_ray.routing.router import Route
from cfr_ray.settings import Settings

_ROWS_PER_UNIT = 64


@dataclass(frozen=True)
class AnswerRows:
    knowledge: Location
    rows: EncodedRows | Location
    """Rows that are encoded already, or a file of samples."""
    asks: list[tuple[int, Route]]
    """Which of them to answer, and with which experts."""

    def run(self, engine: Engine) -> list[str]:
        knowledge, rows = cache.load(self.knowledge), self.rows
        read = rows.read if isinstance(rows, EncodedRows) else cache.load(rows).__getitem__
        requests = [Request(read(row), knowledge, route=route) for row, route in self.asks]
        engine.run(requests)
        return [request.generation.text.strip() for request in requests if request.generation]


@dataclass(eq=False)
class TestSet:
    """A record, and the answers that it still lacks."""

    record: Record
    rows: Callable[[], EncodedRows | Rows | None]
    """Called only if an answer is lacking. None if the rows are out of reach."""
    kept: Location | None = None
    """A folder for answers that belong to no release."""
    lacking: dict[int, dict[str, Route]] = field(default_factory=dict)

    @classmethod
    def stored(
        cls, release: Release, domain: str, stored: StoredTest, kept: Location | None = None
    ) -> "TestSet":
        reread = partial(stored.reread, release.manifest.settings)
        return cls(read_record(release, domain, stored), reread, kept)

    def __post_init__(self) -> None:
        for answers in cache.kept_in(self.kept) if self.kept else ():
            self._add(answers)

    def want(self, knowledge: Knowledge, routes: Sequence[Route]) -> None:
        for row, route in enumerate(routes):
            if (key := answer_key(knowledge, route)) not in self.record.answers[row]:
                self.lacking.setdefault(row, {})[key] = route

    def receive(self, answers: list[tuple[int, str, str]]) -> None:
        self._add(answers)
        if self.kept:
            cache.keep(self.kept / os.urandom(8).hex(), answers)

    def units(self, scratch: Location) -> Iterator[tuple[EncodedRows | Location, list[int]]]:
        """The lacking rows in portions, each with its rows' numbers."""
        lacking = sorted(self.lacking)
        rows = self.rows() if lacking else None
        if isinstance(rows, EncodedRows):
            for start in range(0, len(lacking), _ROWS_PER_UNIT):
                positions = lacking[start : start + _ROWS_PER_UNIT]
                yield rows.take(positions), positions
        elif rows is not None:
            for shard in rows.take(lacking).shards():
                file = cache.save(scratch / os.urandom(8).hex(), [sample for _, sample in shard])
                yield file, [lacking[position] for position, _ in shard]

    def _add(self, answers: list[tuple[int, str, str]]) -> None:
        for row, key, answer in answers:
            self.record.answers[row][key] = answer


def answer_lacking(
    settings: Settings,
    knowledge: Knowledge,
    tests: Sequence[TestSet],
    scratch: Location,
    progress: Progress,
) -> None:
    work, targets, file = [], [], scratch / "knowledge"
    for test in tests:
        for rows, positions in test.units(scratch):
            # Rows of one expert run together, so that they share their passes.
            asks = sorted(
                (key, index, row)
                for index, row in enumerate(positions)
                for key in test.lacking[row]
            )
            work.append(AnswerRows(file, rows, [(i, test.lacking[r][k]) for k, i, r in asks]))
            targets.append((test, [(row, key) for key, _, row in asks]))
    if not work:
        return
    cache.save(file, knowledge)
    total = sum(len(unit.asks) for unit in work)
    with ray_session(), progress.stage("Answering test rows", total) as advance:
        for unit, answers in stream(settings, work):
            test, asked = targets[unit]
            test.receive([(*ask, answer) for ask, answer in zip(asked, answers, strict=True)])
            advance(len(answers))
