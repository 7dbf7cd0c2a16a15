"""Counting what some corrections fixed, and what they broke."""

from collections.abc import Iterator

from cfr_ray.evaluation.record import Outcome, RowName, marks
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.scoring import outcomes, scored_tests
from cfr_ray.results import Corrections
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.answer import TestSet, answer_lacking

_NAMED = 5


def unfixed(
    context: Context, draft: Release, name: str, given: TestSet
) -> list[tuple[RowName, Outcome]]:
    """Ask some corrections as a user would, and return those that get another answer."""
    expert_set, settings = draft.expert_set(), draft.manifest.settings
    routes = expert_set.route_as_for(name, given.record.features)
    given.want(expert_set, routes)
    answer_lacking(context, settings, expert_set, [given])
    scorer = Scorer.of(settings.data, name)
    found = outcomes(given.record, expert_set, routes)
    return [
        (row, outcome)
        for row, outcome, mark in zip(given.record.names, found, marks(found, scorer), strict=True)
        if not (mark == 1 and (outcome.is_out_of_scope or outcome.expert == name))
    ]


def tally(
    context: Context, base: Release, draft: Release, name: str, given: TestSet
) -> tuple[Corrections, list[str]]:
    """Count what the corrections in `given` fixed and broke. Also return warnings."""
    warnings, count = [], len(given.record.names)
    if left := unfixed(context, draft, name, given):
        named = (f"{row.place} gets {(each.answer or '')[:80]!r}" for row, each in left[:_NAMED])
        warnings.append(
            f"{name}: {len(left)} of {count} corrections are not fixed: {'; '.join(named)}"
            f"{'; …' * (len(left) > _NAMED)}. Check that no two rows give one question different "
            "answers, or add rows like these."
        )
    changes = [*_changes(base, draft)]
    asked = [was_right and not is_right for was_right, is_right, known in changes if known]
    if unasked := len(changes) - len(asked):
        warnings.append(
            f"{name}: `broken` leaves out {unasked:,} test rows whose file has gone or changed."
        )
    broken = sum(asked) if asked else None
    return Corrections(given=count, fixed=count - len(left), broken=broken), warnings


def _changes(base: Release, draft: Release) -> Iterator[tuple[bool, bool, bool]]:
    """For each test row that both have: right before, right now, and answered now."""

    def marked(release: Release) -> dict[tuple[str, str], list[tuple[Outcome, bool]]]:
        return {
            (test.domain, test.stored.checksum): [
                (o, o.mark(test.scorer) == 1) for o in test.outcomes
            ]
            for test in scored_tests(release)
        }

    before, after = marked(base), marked(draft)
    for key in before.keys() & after.keys():
        for (_, was_right), (outcome, is_right) in zip(before[key], after[key], strict=True):
            yield was_right, is_right, outcome.answer is not None
