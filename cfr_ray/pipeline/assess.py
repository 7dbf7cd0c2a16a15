"""Stage 4: route every domain's test rows, and answer only those with no stored answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from cfr_ray.data.checking import Checker
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sources import Source
from cfr_ray.engine import Engine, Request
from cfr_ray.evaluation.record import Outcome, Record, Score, answerer
from cfr_ray.method import load_method
from cfr_ray.pipeline import cache
from cfr_ray.pipeline.encoded_rows import EncodedRows
from cfr_ray.pipeline.pool import stream
from cfr_ray.progress import Progress
from cfr_ray.registry.manifest import Domain, Release, StoredTest
from cfr_ray.routing.router import Route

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


class _TestSet:
    """A record under the new router, and the answers that it still lacks."""

    def __init__(self, domain: str, stored: StoredTest, assessor: "Assessor") -> None:
        self.stored, self._knowledge = stored, assessor.knowledge
        read = assessor.draft.artifacts.read
        what = f"the test record of {domain}"
        self.record = Record.load(read(stored.features, what), read(stored.answers, what))
        self.routes = self._knowledge.router.route(self.record.features)
        self.lacking: dict[int, list[Route]] = {}
        for row, route in enumerate(self.routes):
            # Its own expert answers each row too, so that a better router needs no test file.
            wanted = {self.key(r): r for r in (route, replace(route, shares={domain: 1.0}))}
            if lacking := [r for key, r in wanted.items() if key not in self.record.answers[row]]:
                self.lacking[row] = lacking

    def key(self, route: Route) -> str:
        return answerer(self._knowledge.mix(route), self._knowledge.shared)

    def outcomes(self) -> Iterator[Outcome]:
        rows = zip(self.routes, self.record.answers, self.record.references, strict=True)
        for route, answers, references in rows:
            yield Outcome(route.expert, answers.get(self.key(route)), references)


class Assessor:
    def __init__(self, draft: Release, scratch: Location, progress: Progress) -> None:
        self.draft, self.knowledge = draft, draft.knowledge()
        self._scratch, self._progress = scratch, progress

    def assess(self, encoded: Mapping[str, EncodedRows], *, generate: bool) -> tuple[Domain, ...]:
        """Return the domains with their scores. `encoded` holds test sets at hand, by checksum."""
        domains = self.draft.manifest.domains
        tests = {d.name: [_TestSet(d.name, stored, self) for stored in d.tests] for d in domains}
        if generate:
            self._answer([test for each in tests.values() for test in each], encoded)
        return tuple(self._scored(domain, tests[domain.name]) for domain in domains)

    def _answer(self, tests: Sequence[_TestSet], encoded: Mapping[str, EncodedRows]) -> None:
        knowledge = cache.save(self._scratch / "knowledge", self.knowledge)
        work, targets = [], []
        for number, test in enumerate(tests):
            for rows, positions in self._units(number, test, encoded.get(test.stored.checksum)):
                asks = [
                    (i, route) for i, row in enumerate(positions) for route in test.lacking[row]
                ]
                work.append(AnswerRows(knowledge, rows, asks))
                targets.append([(test, positions[i], route) for i, route in asks])
        if not work:
            return
        with self._progress.stage("Answering test rows", sum(map(len, targets))) as advance:
            for unit, answers in stream(self.draft.manifest.settings, work):
                for (test, row, route), answer in zip(targets[unit], answers, strict=True):
                    test.record.answers[row][test.key(route)] = answer
                advance(len(answers))

    def _units(
        self, number: int, test: _TestSet, encoded: EncodedRows | None
    ) -> Iterator[tuple[EncodedRows | Location, list[int]]]:
        lacking = list(test.lacking)
        if encoded is not None:
            for start in range(0, len(lacking), _ROWS_PER_UNIT):
                positions = lacking[start : start + _ROWS_PER_UNIT]
                yield encoded.take(positions), positions
        elif lacking and (rows := self._reread(test.stored)) is not None:
            for index, shard in enumerate(rows.take(lacking).shards()):
                file = self._scratch / f"retest-{number}-{index}.samples"
                cache.save(file, [sample for _, sample in shard])
                yield file, [lacking[position] for position, _ in shard]

    def _reread(self, stored: StoredTest) -> Rows | None:
        """The test rows, unless their files have gone or changed."""
        sources = [Source(Location.of(s.uri), s.is_tree, s.split) for s in stored.sources]
        for limits in (False, True):  # Rows past the backbone's limits may have been skipped.
            inspect = load_method(self.draft.manifest.settings).inspect if limits else None
            rows = Checker(stored.data, inspect).test_rows(sources)
            if not len(rows) or rows.checksum == stored.checksum:
                return rows if len(rows) else None
        return None

    def _scored(self, domain: Domain, tests: Sequence[_TestSet]) -> Domain:
        if not tests:
            return domain
        write = self.draft.artifacts.write
        stored = tuple(
            test.stored.model_copy(update={"answers": write(test.record.dump_answers())})
            for test in tests
        )
        score = Score.of(domain.name, [outcome for test in tests for outcome in test.outcomes()])
        return domain.model_copy(update={"tests": stored, "score": score})
