"""What the page shows beyond the matrix, read from a release's records."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass, field

from cfr_ray.data.image_files import read_image
from cfr_ray.data.images import Picture
from cfr_ray.evaluation.record import Outcome, RowName
from cfr_ray.registry.manifest import Release, StoredTest
from cfr_ray.registry.scoring import ScoredTest, scored_tests, scorer_of
from cfr_ray.report.closed_set import ClosedSet
from cfr_ray.report.stored_rows import read_again

_THUMBNAIL = 240, 240


@dataclass(frozen=True)
class Mistake:
    test: StoredTest
    row: int
    name: RowName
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
    """Each is by domain."""

    margins: dict[str, list[float]] = field(default_factory=dict)
    """Per test row, its own expert's score less the best other's. Negative is misrouted."""
    familiarity: dict[str, list[float]] = field(default_factory=dict)
    mistakes: dict[str, list[Mistake]] = field(default_factory=dict)
    closed_sets: dict[str, ClosedSet] = field(default_factory=dict)

    @classmethod
    def of(cls, release: Release) -> "Findings":
        found = cls()
        for domain in release.manifest.domains:
            if domain.tests and (domain.by_head or release.readout(domain).choices):
                found.closed_sets[domain.name] = ClosedSet(scorer_of(domain))
        for test in scored_tests(release):
            name, margins = test.domain, [*_margins(test)]
            found.margins.setdefault(name, []).extend(margins)
            found.familiarity.setdefault(name, []).extend(r.familiarity for r in test.routes)
            marks = [outcome.mark(test.scorer) for outcome in test.outcomes]
            names = test.record.names
            found.mistakes.setdefault(name, []).extend(
                Mistake(test.stored, row, names[row], test.outcomes[row], margins[row])
                for row, mark in enumerate(marks)
                if mark < 1
            )
            if name in found.closed_sets:
                found.closed_sets[name].rows.extend(zip(test.outcomes, marks, strict=True))
        return found

    def worst(
        self, release: Release, count: int
    ) -> tuple[dict[str, list[ShownMistake]], list[str]]:
        """Return each domain's most clearly misrouted wrong answers first, and any warnings."""
        shown, warnings = dict[str, list[ShownMistake]](), []
        for name, mistakes in self.mistakes.items():
            own = sorted(mistakes, key=lambda m: (m.outcome.expert == name, m.margin))[:count]
            for test in {mistake.test.checksum: mistake.test for mistake in own}.values():
                chosen = [mistake for mistake in own if mistake.test is test]
                if rows := read_again(release, test):
                    samples = rows.take([mistake.row for mistake in chosen])
                    shown.setdefault(name, []).extend(
                        ShownMistake(mistake, sample.question, [*map(_thumbnail, sample.images)])
                        for mistake, sample in zip(chosen, samples, strict=True)
                    )
                else:
                    warnings.append(
                        f"{name}: its mistakes' questions are left out, because "
                        f"{test.source} has gone or changed."
                    )
        return shown, warnings


def _margins(test: ScoredTest) -> Iterator[float]:
    for scores in (dict(route.scores) for route in test.routes):
        yield scores.pop(test.domain, 0.0) - max(scores.values(), default=0.0)


def _thumbnail(picture: Picture) -> str:
    image = read_image(picture).load()
    image.thumbnail(_THUMBNAIL)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
