"""A release beside the one that it was built on: accuracy, and the test rows that broke."""

from collections.abc import Iterator
from dataclasses import dataclass

from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.data.local_reader import read_on_all_cores
from cfr_ray.evaluation.record import Outcome
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.scoring import ScoredTest, scored_tests
from cfr_ray.serving.access.caller import Caller

MOST_BROKEN = 50
_MOST_CHARACTERS = 500
_REFUSED = "(turned away)"


@dataclass(frozen=True)
class Accuracy:
    """In percent. None where it was not measured."""

    domain: str
    before: float | None
    after: float | None
    measured_on: str


@dataclass(frozen=True)
class BrokenRow:
    domain: str
    place: str
    question: str | None
    """A release stores no question, so it is None unless the test file can be read again."""
    expected: str
    answer: str
    expert: str | None


@dataclass(frozen=True)
class Comparison:
    accuracy: list[Accuracy]
    compared_rows: int
    """The test rows that both releases have answered."""
    broken_count: int
    broken: list[BrokenRow]
    """The first of the rows that were right, and no longer are."""


def compare(before: Release | None, after: Release, learned: str, caller: Caller) -> Comparison:
    """Compare the domains that the caller reaches. The domain that was `learned` comes first."""
    domains = [each for each in after.manifest.domains if caller.reaches(each.name)]
    domains.sort(key=lambda domain: domain.name != learned)
    compared, count, broken = 0, 0, list[BrokenRow]()
    for old, new in _shared_tests(before, after) if before else ():
        if not caller.reaches(new.domain):
            continue
        answered = [row for row, each in enumerate(new.outcomes) if each.answer is not None]
        rows = [row for row in answered if _is_right(old, row) and not _is_right(new, row)]
        compared += len(answered)
        count += len(rows)
        if shown := rows[: MOST_BROKEN - len(broken)]:
            broken += _broken_rows(new, shown, caller)
    earlier = {each.name: each for each in before.manifest.domains} if before else {}
    accuracy = [_accuracy(earlier.get(each.name), each) for each in domains]
    return Comparison(accuracy, compared, count, broken)


def _accuracy(old: Domain | None, new: Domain) -> Accuracy:
    for paired in new.paired:
        if old and paired.champion == old.expert:
            return Accuracy(new.name, paired.before, paired.after, paired.rows)
    if new.score:
        before = old.score if old else None
        rows = f"{new.score.rows:,} test rows"
        if new.model_labelled_tests:
            rows += f" ({new.model_labelled_tests:,} model-labelled)"
        if before and before.rows != new.score.rows:
            rows += f", and {before.rows:,} before"
        return Accuracy(new.name, before.accuracy if before else None, new.score.accuracy, rows)
    # Held-out rows are scored only as they are learned, so an older figure is not shown again.
    held_before, held = old.held_out if old else None, new.held_out
    if held and held.is_current and held != held_before:
        was = held_before.accuracy if held_before and held_before.is_current else None
        kind = "model-labelled" if new.trainings[-1].model_labelled else "training"
        return Accuracy(new.name, was, held.accuracy, f"{held.rows:,} held-out {kind} rows")
    return Accuracy(new.name, None, None, "Nothing: it has no test rows")


def _shared_tests(before: Release, after: Release) -> Iterator[tuple[ScoredTest, ScoredTest]]:
    old = {(test.domain, test.stored.checksum): test for test in scored_tests(before)}
    for test in scored_tests(after):
        if earlier := old.get((test.domain, test.stored.checksum)):
            yield earlier, test


def _is_right(test: ScoredTest, row: int) -> bool:
    return test.outcomes[row].mark(test.scorer) == 1


def _broken_rows(test: ScoredTest, rows: list[int], caller: Caller) -> Iterator[BrokenRow]:
    # Reading a test set again decodes all of its images, which is too much work for the ingress.
    has_images = any(name.images for name in test.record.names)
    again = None if has_images else test.stored.read_again(read_on_all_cores)
    samples = again.take(rows) if again else [None] * len(rows)
    for row, sample in zip(rows, samples, strict=True):
        name, outcome = test.record.names[row], test.outcomes[row]
        expected = _REFUSED if outcome.references[0] == OUT_OF_SCOPE else outcome.references[0]
        answer, expert = _reply(outcome, caller)
        yield BrokenRow(
            test.domain,
            ", ".join([name.place, *name.images]),
            sample.question[:_MOST_CHARACTERS] if sample else None,
            expected[:_MOST_CHARACTERS],
            answer[:_MOST_CHARACTERS],
            expert,
        )


def _reply(outcome: Outcome, caller: Caller) -> tuple[str, str | None]:
    """Return a row's answer and its expert, without what another caller's domain said."""
    if outcome.expert is None:
        return _REFUSED, None
    if not caller.reaches(outcome.expert):
        return "(not answered by its own domain)", None
    return outcome.answer or "", outcome.expert
