"""One pass over a domain that finds every problem, for `check` and `learn` alike."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, starmap

import numpy as np

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.chunk_check import CheckedChunk, Scan, check_chunk
from cfr_ray.data.location import Location
from cfr_ray.data.problems import Problem, Problems
from cfr_ray.data.reading import Chunk, columns_of
from cfr_ray.data.rows import ROW, Rows
from cfr_ray.data.sample_blocks import Block, Spool
from cfr_ray.data.sources import DomainFiles, Source
from cfr_ray.errors import DataError

Reader = Callable[[Sequence[Scan]], Iterable[CheckedChunk]]
"""Checks every chunk of these scans, and gives them in any order."""

_SECONDS_BEFORE_PROCESSES = 0.5
"""About what it takes to start them, so a small domain is done sooner without."""


def read_on_all_cores(scans: Sequence[Scan]) -> Iterator[CheckedChunk]:
    """The reader that needs no Ray and no cache."""
    chunks, spool = chain.from_iterable(scan.chunks() for scan in scans), Spool()
    for checked in _check_chunks(chunks):
        checked.block = spool.add(checked.block)
        yield checked


def _check_chunks(chunks: Iterator[tuple[Scan, Chunk]]) -> Iterator[CheckedChunk]:
    deadline = time.monotonic() + _SECONDS_BEFORE_PROCESSES
    for checked in starmap(check_chunk, chunks):
        yield checked
        if time.monotonic() > deadline:
            break
    if following := next(chunks, None):
        import joblib  # Unlike multiprocessing, it never runs the caller's script again.

        calls = starmap(joblib.delayed(check_chunk), chain([following], chunks))
        yield from joblib.Parallel(-1, return_as="generator", batch_size=1)(calls)


@dataclass
class Checker:
    settings: DataSettings
    read: Reader = read_on_all_cores
    advance: Callable[[int], None] = lambda rows: None
    problems: Problems = field(default_factory=Problems)
    warnings: list[str] = field(default_factory=list)

    def domain(self, files: DomainFiles) -> tuple[Rows, Rows]:
        """Return the good training rows and the good test rows."""
        location, share = files.location, self.settings.holdout
        train, test = self._splits(
            [Scan(source, self.settings, training=True) for source in files.train],
            [Scan(source, self.settings) for source in (() if share else files.test)],
        )
        if share and len(train):
            train, test = train.hold_out(share)
            if files.test:
                self.warnings.append(f"{location}: data.holdout replaces its own test rows.")
        if not len(train) and not self.problems.fatal:
            message = f"empty domain: it has no {'good ' * bool(self.problems)}training rows"
            self.problems.add(Problem(str(location), message, whole_file=True))
        if len(train):
            self._warn(location, train, test)
        return train, test

    def test_rows(self, sources: Iterable[Source]) -> Rows:
        """Read a test set again, from its own files or those that it was held out of."""
        share = self.settings.holdout
        rows = self.rows(sources, training=bool(share))
        return rows.hold_out(share)[1] if share and len(rows) else rows

    def rows(
        self, sources: Iterable[Source], *, answers: bool = True, training: bool = False
    ) -> Rows:
        return self._splits([Scan(each, self.settings, answers, training) for each in sources])[0]

    def insist(self, *, skip_bad_rows: bool) -> None:
        """Raise unless the rows found may be learned."""
        if self.problems.fatal or (self.problems and not skip_bad_rows):
            advice = [] if self.problems.fatal else ["Fix the data, or pass --skip-bad-rows."]
            raise DataError("\n".join(self.problems.texts() + advice))

    def _splits(self, *splits: list[Scan]) -> list[Rows]:
        """Read all of these in one pass."""
        scans = [scan for split in splits for scan in split]
        chunks: dict[str, list[CheckedChunk]] = {scan.id: [] for scan in scans}
        for checked in self.read(scans):
            chunks[checked.scan.id].append(checked)
            self.advance(checked.size)
        for scan in scans:
            chunks[scan.id].sort(key=lambda checked: checked.number)
            self._report(scan, chunks[scan.id])
        return [_joined([each for scan in split for each in chunks[scan.id]]) for split in splits]

    def _report(self, scan: Scan, chunks: Sequence[CheckedChunk]) -> None:
        for checked in chunks:
            self.problems.extend(checked.problems)
        source, keys = scan.source, {key for checked in chunks for key in checked.keys}
        read_whole = not chunks[-1].problems.fatal
        absent = columns_of(source, self.settings).absent(keys)
        if scan.answers and keys and read_whole and absent:
            self.problems.add(Problem(source.label, f"no such column: {absent}", whole_file=True))
        if ignored := [name for checked in chunks for name in checked.ignored]:
            self.warnings.append(
                f"{source.location}: ignored {len(ignored):,} files that are not images, "
                f"such as {ignored[0]}."
            )

    def _warn(self, location: Location, train: Rows, test: Rows) -> None:
        if len(np.unique(train.answers)) == 1:
            answer = next(iter(train)).answers[0]
            self.warnings.append(
                f"{location}: every training row has the same answer, {answer[:80]!r}."
            )
        if not len(test):
            self.warnings.append(
                f"{location}: no test rows, so its accuracy is not measured. Give a folder with "
                "train.* and test.*, or --set data.holdout=0.2."
            )
        elif len(seen := test.take(np.flatnonzero(np.isin(test.prompts, train.prompts)))):
            places = "; ".join(sample.place for sample in islice(seen, 5))
            self.warnings.append(
                f"{location}: test rows that also occur in training, which flatters the score: "
                f"{len(seen):,} of {len(test):,} ({places})."
            )


def _joined(chunks: Sequence[CheckedChunk]) -> Rows:
    blocks: list[Block] = [checked.block for checked in chunks]
    index = np.concatenate([np.empty(0, ROW), *(checked.index for checked in chunks)])
    index["block"] = np.repeat(range(len(chunks)), [len(checked.index) for checked in chunks])
    links = [pair for checked in chunks for pairs in checked.links.values() for pair in pairs]
    return Rows(index, blocks, links, any(checked.scan.is_local for checked in chunks))
