"""Answering the test rows that a record lacks, so that no (row, expert) is ever computed twice."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from cfr_ray.config.settings import Settings
from cfr_ray.data.encoded import Encoded
from cfr_ray.data.location import Location
from cfr_ray.data.rows import Rows
from cfr_ray.data.sample import Sample
from cfr_ray.evaluation.record import Record, StoredAnswer, answerer
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.registry.manifest import Release, StoredTest
from cfr_ray.registry.scoring import read_record
from cfr_ray.routing.router import Route
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context, Size
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.stages.encoded_rows import EncodedRows
from cfr_ray.stages.feed import feed
from cfr_ray.stages.read import reader

_ROWS_PER_UNIT = 64
AnsweredRows = list[tuple[int, str, StoredAnswer]]
"""Each with its row and its `answerer`."""


@dataclass(eq=False)
class TestSet:
    """A record, and the answers that it still lacks."""

    record: Record
    rows: Callable[[], EncodedRows | Rows | None]
    """Called only if an answer is lacking. None if the rows' files have gone or changed."""
    kept: Location | None = None
    """A folder for answers that belong to no release."""
    lacking: dict[int, dict[str, Route]] = field(default_factory=dict)

    @classmethod
    def stored(
        cls,
        context: Context,
        release: Release,
        domain: str,
        stored: StoredTest,
        kept: Location | None = None,
    ) -> "TestSet":
        read = reader(context, release.manifest.settings)
        return cls(read_record(release, domain, stored), lambda: stored.read_again(read), kept)

    def __post_init__(self) -> None:
        for answers in cache.kept_in(self.kept) if self.kept else ():
            self._add(answers)

    def want(self, expert_set: ExpertSet, routes: Sequence[Route]) -> None:
        for row, route in enumerate(routes):
            if not expert_set.needs_backbone(route):
                continue
            mix = expert_set.mix(route)
            if self.record.stored(row, mix, expert_set.limit(route)) is None:
                self.lacking.setdefault(row, {})[answerer(mix)] = route

    def receive(self, answers: AnsweredRows) -> None:
        self._add(answers)
        if self.kept:
            cache.keep(self.kept / os.urandom(8).hex(), answers)

    def _add(self, answers: AnsweredRows) -> None:
        for row, key, answer in answers:
            self.record.answers[row][key] = answer


@dataclass(frozen=True)
class _AnswerRows:
    expert_set: Location
    test: int
    asks: list[tuple[str, int, int, Route]]
    """The `answerer`, the row's place in this unit and in its test set, and the route."""

    def __call__(
        self, model: LoadedModel, rows: Sequence[Sample | Encoded]
    ) -> tuple[int, AnsweredRows]:
        asked, routes = [rows[at] for _, at, _, _ in self.asks], [ask[3] for ask in self.asks]
        requests = model.engine.answer(asked, cache.load(self.expert_set), routes)
        answers = []
        for (key, _, row, _), request in zip(self.asks, requests, strict=True):
            made = request.generation
            assert made is not None
            cut, chance = made.finish_reason == "length", round(made.log_chance, 4)
            stored = StoredAnswer(
                made.text.strip(), made.tokens, cut, chance, made.out_of_context, made.fields
            )
            answers.append((row, key, stored))
        return self.test, answers


@dataclass(frozen=True)
class _FromCache:
    rows: EncodedRows
    answer: _AnswerRows

    def run(self, model: LoadedModel) -> tuple[int, AnsweredRows]:
        return self.answer(model, [self.rows.read(at) for at in range(len(self.rows))])


def answer_lacking(
    context: Context,
    settings: Settings,
    expert_set: ExpertSet,
    tests: Sequence[TestSet],
    title: str = "Answering test rows",
) -> None:
    """Generate the answers that these test sets lack, and add them to their records."""
    file = context.scratch / os.urandom(8).hex()

    def unit(number: int, rows: Sequence[int]) -> _AnswerRows:
        lacking = tests[number].lacking
        asks = [
            (key, at, row, lacking[row][key]) for at, row in enumerate(rows) for key in lacking[row]
        ]
        # Rows of one expert run together, so that they share their passes.
        return _AnswerRows(file, number, sorted(asks, key=lambda ask: ask[:2]))

    cached, unread, local = [], [], False
    for number, test in enumerate(tests):
        lacking = sorted(test.lacking)
        rows = test.rows() if lacking else None
        if isinstance(rows, EncodedRows):
            parts = (
                lacking[at : at + _ROWS_PER_UNIT] for at in range(0, len(lacking), _ROWS_PER_UNIT)
            )
            cached += [_FromCache(rows.take(part), unit(number, part)) for part in parts]
        elif rows is not None:
            local |= rows.local
            for shard in rows.take(lacking).shards():
                unread.append((shard, unit(number, [lacking[at] for at in shard.positions])))
    total = sum(len(each.answer.asks) for each in cached) + sum(len(u.asks) for _, u in unread)
    if not total:
        return
    cache.save(file, expert_set)
    with context.progress.stage(title, total) as advance:
        fed = (result for _, result in feed(context, settings, unread, local=local))
        executor = context.executor.sized(settings, Size(sum(len(each.rows) for each in cached)))
        for number, answers in chain(executor.stream(settings, cached), fed):
            tests[number].receive(answers)
            advance(len(answers))
