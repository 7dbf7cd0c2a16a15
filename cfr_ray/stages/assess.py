"""Assessing: route every domain's test rows, and answer only those with no stored answer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from cfr_ray.data.rows import Rows
from cfr_ray.errors import NoJudgeError, TeacherError
from cfr_ray.evaluation.record import Score
from cfr_ray.registry.manifest import Domain, Part, Release
from cfr_ray.registry.scoring import outcomes, scorer_of
from cfr_ray.runtime.executor import Context
from cfr_ray.stages.answer import TestSet, answer_lacking
from cfr_ray.stages.encoded_rows import EncodedRows


def assess(
    context: Context,
    draft: Release,
    base: Release | None,
    encoded: Mapping[str, EncodedRows | Rows],
    *,
    generate: bool,
    may_skip_judge: bool = False,
) -> tuple[Domain, ...]:
    """Return the domains with their scores. `encoded` holds test sets at hand, by checksum.

    With `may_skip_judge`, a domain whose answers cannot be judged now is left with no score.
    """
    expert_set, tests, routes = draft.expert_set(), {}, {}
    for domain in draft.manifest.domains:
        tests[domain.name] = [
            # Its stored answers were given under the settings of `base`.
            TestSet.stored(context, base or draft, domain.name, each)
            for each in domain.tests
        ]
        for test, stored in zip(tests[domain.name], domain.tests, strict=True):
            if stored.checksum in encoded:
                test.rows = partial(encoded.get, stored.checksum)
            routes[test] = expert_set.route_as_for(domain.name, test.record.features)
            test.want(expert_set, routes[test])
            # Its own expert answers each row too, so that a better router needs no test file.
            test.want(expert_set, [replace(r, shares={domain.name: 1.0}) for r in routes[test]])
    if generate:
        answer_lacking(context, draft.manifest.settings, expert_set, list(routes))

    def scored(domain: Domain) -> Domain:
        scorer, pairs = scorer_of(domain), [*zip(tests[domain.name], domain.tests, strict=True)]
        found = {old.checksum: outcomes(t.record, expert_set, routes[t]) for t, old in pairs}

        def score(checksums: Iterable[str]) -> Score | None:
            own = [outcome for checksum in checksums for outcome in found[checksum]]
            try:
                return Score.of(domain.name, own, scorer) if own else None
            except (NoJudgeError, TeacherError):
                if not may_skip_judge:
                    raise
                context.progress.warn([f"{domain.name} is not scored, for want of the judge."])
                return None

        whole, stored = score(found), []
        parts = {n: Part(tests=p.tests, score=score(p.tests)) for n, p in domain.parts.items()}
        for test, old in pairs:
            test.record.keep_verdicts_on(found[old.checksum], scorer)
            answers = draft.artifacts.write(test.record.dump_answers())
            stored.append(old.model_copy(update={"answers": answers}))
        changes = {"tests": tuple(stored), "score": whole, "parts": parts}
        return domain.model_copy(update=changes)

    return tuple(scored(domain) if domain.tests else domain for domain in draft.manifest.domains)
