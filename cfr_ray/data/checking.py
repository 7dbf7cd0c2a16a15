"""One pass over a domain that finds every problem, for `check` and `learn` alike."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from cfr_ray.config.settings import DataSettings
from cfr_ray.data.advice import setting
from cfr_ray.data.chunk_check import CheckedChunk, Scan
from cfr_ray.data.containers.compression import unpacked_name
from cfr_ray.data.fields.answers import doubt_about_lists
from cfr_ray.data.fields.missing import NO_ANSWER
from cfr_ray.data.fields.options import doubt_about_numbers
from cfr_ray.data.fields.split_column import doubt_about_flags
from cfr_ray.data.fields.usage import Usage
from cfr_ray.data.lacking_columns import lacking_column
from cfr_ray.data.local_reader import read_on_all_cores
from cfr_ray.data.problems import Problem, Problems
from cfr_ray.data.reading import columns_of
from cfr_ray.data.rows import ROW, Rows
from cfr_ray.data.sources import DomainFiles, Source, Sources
from cfr_ray.data.splits import HELD_OUT, TRAIN, split_name
from cfr_ray.data.unlabelled import about_unlabelled, hidden_label
from cfr_ray.data.untaught import about_untaught, repeated_answers
from cfr_ray.errors import DataError

Reader = Callable[[Sequence[Scan]], Iterable[CheckedChunk]]
"""Checks every chunk of these scans, and gives them in any order."""
_Split = list[CheckedChunk]
"""All chunks of some sources, in order."""


@dataclass
class Checker:
    settings: DataSettings
    read: Reader = read_on_all_cores
    advance: Callable[[int], None] = lambda rows: None
    problems: Problems = field(default_factory=Problems)
    usage: Usage = field(default_factory=Usage)
    test_sources: Sources = ()
    """After `domain`, what `test_rows` can read its test rows from again."""
    _warnings: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        return self.usage.warnings + self._warnings

    def domain(
        self, files: DomainFiles, *, is_whole: bool = True, is_tested: bool = False
    ) -> tuple[Rows, Rows]:
        """Return the good training rows and the good test rows.

        The flags say whether these are all of the domain's rows, and whether it has other tests.
        """
        location, share = files.location, self.settings.holdout
        sources = _marked(files.train, TRAIN)
        own, first = self._read(
            [Scan(source, self.settings, training=True) for source in sources],
            [Scan(source, self.settings) for source in (() if share else files.test)],
        )
        train, marks = self._adopt(own), Counter(self.usage.marked)
        if doubt := doubt_about_flags(self.usage, self.settings.ignore):
            self.problems.add(Problem(str(location), doubt, whole_file=True))
        held_out = [*files.held_out, *(_marked(files.train, k) for k in HELD_OUT if marks[k])]
        if share:
            train, test = train.hold_out(share) if len(train) else (train, train)
            self.test_sources = sources
            if held_out:
                self._warnings.append(f"{location}: data.holdout replaces its own test rows.")
        else:
            test = self._first_with_answers(held_out, first, train)
        self.problems.fatal |= not len(train) and self.problems.are_of_columns
        if not len(train) and not self.problems.fatal:
            self.problems.add(Problem(str(location), self._why_empty(marks), whole_file=True))
        self._check_option_numbers(files)
        if len(train):
            self._warn(files, train, test, is_whole, is_tested)
        return train, test

    def rows_to_score(self, files: DomainFiles) -> Rows:
        """The test rows where the files have any, and otherwise all."""
        if files.held_out:
            rows = self._first_with_answers(files.held_out, [])
        else:
            (split,) = self._read([Scan(source, self.settings) for source in files.train])
            marks = sum((checked.usage.marked for checked in split), Counter[str]())
            held_out = [_marked(files.train, kind) for kind in HELD_OUT if marks[kind]]
            if len(marks) > 1:
                self._warnings.append(f"{files.location}: only its held-out rows are scored.")
            rows = self._first_with_answers(held_out, []) if len(marks) > 1 else self._adopt(split)
        self._check_option_numbers(files)
        return rows

    def test_rows(self, sources: Iterable[Source]) -> Rows:
        """Read a test set again, from its own files or those that it was held out of."""
        share = self.settings.holdout
        rows = self.rows(sources, training=bool(share))
        return rows.hold_out(share)[1] if share and len(rows) else rows

    def rows(
        self, sources: Iterable[Source], *, answers: bool = True, training: bool = False
    ) -> Rows:
        scans = [Scan(source, self.settings, answers, training) for source in sources]
        return self._adopt(self._read(scans)[0])

    def insist(self, *, skip_bad_rows: bool) -> None:
        """Raise unless the rows found may be learned."""
        if self.problems.fatal or (self.problems and not skip_bad_rows):
            advice = "Fix the data, or pass --skip-bad-rows to leave those rows out."
            raise DataError("\n".join(self.problems.texts() + [advice] * (not self.problems.fatal)))

    def _read(self, *splits: list[Scan]) -> list[_Split]:
        """Read all of these in one pass."""
        chunks: dict[str, _Split] = {scan.id: [] for split in splits for scan in split}
        for checked in self.read([scan for split in splits for scan in split]):
            chunks[checked.scan.id].append(checked)
            self.advance(checked.size)
        for each in chunks.values():
            each.sort(key=lambda checked: checked.number)
        return [[checked for scan in split for checked in chunks[scan.id]] for split in splits]

    def _adopt(self, split: _Split) -> Rows:
        """Return its rows, and make its problems and warnings the domain's."""
        by_scan: dict[str, _Split] = {}
        for checked in split:
            by_scan.setdefault(checked.scan.id, []).append(checked)
            self.usage.add(checked.usage)
        for chunks in by_scan.values():
            self._report(chunks[0].scan, chunks)
        return _joined(split)

    def _report(self, scan: Scan, chunks: _Split) -> None:
        problems = Problems()
        for checked in chunks:
            problems.extend(checked.problems)
        lacking = lacking_column(chunks, problems)
        self.problems.extend(problems)
        source, keys = scan.source, {key for checked in chunks for key in checked.keys}
        absent = columns_of(source, self.settings).absent(keys, mapped=scan.answers)
        if keys and absent and not chunks[-1].problems.fatal:
            self.problems.add(Problem(source.label, f"no such column: {absent}", whole_file=True))
        elif lacking:
            self.problems.add(lacking)
        unread = [each for checked in chunks for each in checked.unread]
        for what, count in Counter(each.what for each in unread).items():
            example = next(each.example for each in unread if each.what == what)
            self._warnings.append(f"{source.label}: ignored {count:,} {what}, such as {example}.")

    def _first_with_answers(
        self, held_out: Sequence[Sources], first: _Split, train: Rows | None = None
    ) -> Rows:
        """`first` is the first of them, if it has been read."""
        for position, sources in enumerate(held_out):
            scans = [Scan(source, self.settings) for source in sources]
            split = first if first and not position else self._read(scans)[0]
            if cause := _why_unanswered(split, train):
                self._warnings.append(
                    f"{_title(sources)}: it has no answers, so it is not tested on ({cause})."
                )
                continue
            for other in held_out[position + 1 :]:
                self._warnings.append(f"{_title(other)}: neither trained nor tested on.")
            self.test_sources = sources
            return self._adopt(split)
        return _joined([])

    def _why_empty(self, marks: Counter[str]) -> str:
        if marks and not marks[TRAIN]:
            keys = self.usage.used["split"]
            return (
                f"empty domain: {', '.join(map(repr, keys))} holds out every row. "
                f"Pass {setting('ignore', *self.settings.ignore, *keys)} to train on them"
            )
        return f"empty domain: it has no {'good ' * bool(self.problems)}training rows"

    def _check_option_numbers(self, files: DomainFiles) -> None:
        if doubt := doubt_about_numbers(self.usage):
            message, refuses = doubt
            if refuses:
                self.problems.add(Problem(str(files.location), message, whole_file=True))
            else:
                self._warnings.append(f"{files.location}: {message}.")

    def _warn(
        self, files: DomainFiles, train: Rows, test: Rows, is_whole: bool, is_tested: bool
    ) -> None:
        def warn(text: str) -> None:
            self._warnings.append(f"{files.location}: {text}.")

        if files.unread:
            warn(f"not read: {', '.join(files.unread[:10])}")
        first = files.train[0].location
        if (name := split_name(unpacked_name(first).stem)) and name.kind != TRAIN:
            warn(f"{first.name} is named as {name.kind} rows, and is trained on")
        if is_whole and len(np.unique(train.answers)) == 1:
            warn(f"every training row has the same answer, {next(iter(train)).answers[0][:80]!r}")
        for doubt in filter(None, [about_unlabelled(train, test), doubt_about_lists(self.usage)]):
            warn(doubt)
        several, none = self.settings.lists == "labels", self.settings.none
        taught = repeated_answers(train, several=several) if is_whole and len(test) else []
        if taught and (untaught := about_untaught(test, taught, several=several)):
            warn(untaught)
        if none and is_whole and not (train.out_of_scope.any() or test.out_of_scope.any()):
            warn(f"no row has the answer {none!r}, which data.none names")
        if not (len(test) or is_tested):
            warn(
                "no test rows, so its accuracy is not measured. Give a folder with train.* and "
                f"test.*, or pass {setting('holdout', 0.2)} to hold some out"
            )
        elif len(seen := test.take(np.flatnonzero(np.isin(test.prompts, train.prompts)))):
            places = "; ".join(sample.place for sample in islice(seen, 5))
            warn(
                "test rows that also occur in training, which inflates the score: "
                f"{len(seen):,} of {len(test):,} ({places})"
            )


def _why_unanswered(split: _Split, train: Rows | None) -> str | None:
    """Say why these held-out rows have no answers, if none of them has one."""
    kinds = {kind for checked in split for kind in checked.problems.kinds}
    if kinds == {NO_ANSWER} and not any(len(checked.index) for checked in split):
        example = next(c.problems.first(NO_ANSWER) for c in split if c.problems).message
        return example.partition(": ")[2].partition(". ")[0]
    label = hidden_label(_joined(split), train)
    return label and f"every row's answer is {label}"


def _marked(sources: Sources, split: str) -> Sources:
    return tuple(replace(source, marked=split) for source in sources)


def _title(sources: Sources) -> str:
    part = sources[0].marked or sources[0].split
    return f"{sources[0].label}, {part} rows" if part else sources[0].label


def _joined(chunks: _Split) -> Rows:
    index = np.concatenate([np.empty(0, ROW), *(checked.index for checked in chunks)])
    index["block"] = np.repeat(range(len(chunks)), [len(checked.index) for checked in chunks])
    links = [pair for checked in chunks for pairs in checked.links.values() for pair in pairs]
    local = any(checked.scan.is_local for checked in chunks)
    return Rows(index, [checked.block for checked in chunks], links, local)
