"""One pass over a domain that finds every problem, for `check` and `learn` alike."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from cfr_ray.data.image_files import ImageFiles, read_image
from cfr_ray.data.location import Location
from cfr_ray.data.problems import Problems
from cfr_ray.data.reading import Ignored, Problem, read_samples
from cfr_ray.data.rows import Rows, Spool
from cfr_ray.data.sample import Sample
from cfr_ray.data.sources import DomainFiles, Source
from cfr_ray.errors import DataError
from cfr_ray.settings import DataSettings

Checked = tuple[Sample, list[bytes]]


@dataclass
class Checker:
    settings: DataSettings
    inspect: Callable[..., None] | None = None
    """A method's `inspect`, which adds the backbone's limits."""
    advance: Callable[[int], None] = lambda rows: None
    problems: Problems = field(default_factory=Problems)
    warnings: list[str] = field(default_factory=list)

    def domain(self, files: DomainFiles) -> tuple[Rows, Rows]:
        """Return the good training rows and the good test rows."""
        location = files.location
        train = self.rows(files.train, training=True)
        if self.settings.holdout and len(train):
            train, test = train.hold_out(self.settings.holdout)
            if files.test:
                self.warnings.append(f"{location}: data.holdout replaces its own test rows.")
        else:
            test = self.rows(files.test)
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
        spool = Spool()
        for source in sources:
            for sample, digests in self._checked(source, answers):
                try:
                    if self.inspect:
                        images = tuple(map(read_image, sample.images))
                        self.inspect(replace(sample, images=images), answers=training)
                    spool.add(sample, digests)
                except DataError as error:
                    self.problems.add(Problem(sample.place, str(error)))
        return Rows.of(spool)

    def insist(self, *, skip_bad_rows: bool) -> None:
        """Raise unless the rows found may be learned."""
        if self.problems.fatal or (self.problems and not skip_bad_rows):
            advice = [] if self.problems.fatal else ["Fix the data, or pass --skip-bad-rows."]
            raise DataError("\n".join(self.problems.texts() + advice))

    def _checked(self, source: Source, answers: bool) -> Iterator[Checked]:
        images = ImageFiles(source, self.settings.images)

        def check(sample: Sample) -> Checked | Problem:
            try:
                found = [images.check(picture) for picture in sample.images]
            except DataError as error:
                return Problem(sample.place, str(error))
            return replace(sample, images=tuple(p for p, _ in found)), [d for _, d in found]

        ignored: list[str] = []
        items = read_samples(source, self.settings, answers=answers)
        cores = os.cpu_count() or 1
        with ThreadPoolExecutor(cores) as pool:  # Pillow decodes without the interpreter lock.
            while batch := list(islice(items, 32 * cores)):
                decoding = pool.map(check, [s for s in batch if isinstance(s, Sample) and s.images])
                for item in batch:
                    if isinstance(item, Ignored):
                        ignored.append(item.name)
                    elif isinstance(item, Problem):
                        self.problems.add(item)
                    elif not item.images:
                        yield item, []
                    elif isinstance(result := next(decoding), Problem):
                        self.problems.add(result)
                    else:
                        yield result
                self.advance(len(batch))
        if ignored:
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
