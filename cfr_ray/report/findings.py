"""What the page shows beyond the matrix, read from a release's records."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from cfr_ray.data.chunk_check import CheckedChunk, Scan
from cfr_ray.data.image_files import read_image
from cfr_ray.data.images import Picture
from cfr_ray.data.local_reader import read_on_all_cores
from cfr_ray.data.rows import Rows
from cfr_ray.evaluation.record import Outcome
from cfr_ray.methods.base import load_method
from cfr_ray.registry.manifest import Release, StoredTest
from cfr_ray.registry.scoring import outcomes, read_record, scorer_of

_THUMBNAIL = 240, 240


@dataclass(frozen=True)
class Mistake:
    domain: str
    test: StoredTest
    row: int
    outcome: Outcome
    margin: float


@dataclass(frozen=True)
class ShownMistake:
    mistake: Mistake
    question: str
    images: list[str]
    """As data: URIs."""


@dataclass
class Findings:
    margins: dict[str, list[float]] = field(default_factory=dict)
    """Per test row, its own expert's score less the best other's. Negative is misrouted."""
    familiarity: dict[str, list[float]] = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)

    @classmethod
    def of(cls, release: Release) -> "Findings":
        found, expert_set = cls(), release.expert_set()
        for domain in release.manifest.domains:
            name = domain.name
            for test in domain.tests:
                record, scorer = read_record(release, name, test), scorer_of(domain)
                routes = expert_set.router.route(record.features)
                for row, outcome in enumerate(outcomes(record, expert_set, routes)):
                    scores = dict(routes[row].scores)
                    margin = scores.pop(name) - max(scores.values(), default=0.0)
                    found.margins.setdefault(name, []).append(margin)
                    found.familiarity.setdefault(name, []).append(routes[row].familiarity)
                    if outcome.answer is not None and not outcome.mark(scorer):
                        found.mistakes.append(Mistake(name, test, row, outcome, margin))
        return found

    def worst(self, release: Release, count: int) -> tuple[list[ShownMistake], list[str]]:
        """Return each domain's most clearly misrouted wrong answers first, and any warnings."""
        shown, warnings = [], []
        for domain in release.manifest.domains if count else ():
            own = [mistake for mistake in self.mistakes if mistake.domain == domain.name]
            own = sorted(own, key=lambda m: (m.outcome.expert == m.domain, m.margin))[:count]
            for test in domain.tests:
                chosen = [mistake for mistake in own if mistake.test is test]
                if chosen and (rows := _test_rows(release, test)):
                    samples = rows.take([mistake.row for mistake in chosen])
                    shown += [
                        ShownMistake(mistake, sample.question, [*map(_thumbnail, sample.images)])
                        for mistake, sample in zip(chosen, samples, strict=True)
                    ]
                elif chosen:
                    where = test.sources[0].uri if test.sources else "its table from Python"
                    warnings.append(
                        f"{domain.name}: its mistakes are left out, because "
                        f"{where} has gone or changed."
                    )
        return shown, warnings


def _test_rows(release: Release, test: StoredTest) -> Rows | None:
    def within_limits(scans: Sequence[Scan]) -> Iterator[CheckedChunk]:
        for checked in read_on_all_cores(scans):
            if len(checked.index):  # Files that have gone need no tokeniser.
                checked.apply_limits(method().inspect)
            yield checked

    # It takes seconds to load, and matters only if rows past its limits were skipped.
    method = cache(partial(load_method, release.manifest.settings))
    return test.read_again(read_on_all_cores) or test.read_again(within_limits)


def _thumbnail(picture: Picture) -> str:
    image = read_image(picture).load()
    image.thumbnail(_THUMBNAIL)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
