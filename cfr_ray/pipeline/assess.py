"""Stage 4: route every domain's test rows, and answer only those with no stored answer."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from cfr_ray.data.location import Location
from cfr_ray.evaluation.record import Score
from cfr_ray.pipeline.answering import TestSet, answer_lacking
from cfr_ray.pipeline.encoded_rows import EncodedRows
from cfr_ray.progress import Progress
from cfr_ray.registry.manifest import Domain, Release
from cfr_ray.registry.scoring import outcomes, scorer_of


def assess(
    draft: Release,
    encoded: Mapping[str, EncodedRows],
    scratch: Location,
    progress: Progress,
    *,
    generate: bool,
) -> tuple[Domain, ...]:
    """Return the domains with their scores. `encoded` holds test sets at hand, by checksum."""
    knowledge, tests, routes = draft.knowledge(), {}, {}
    for domain in draft.manifest.domains:
        tests[domain.name] = [TestSet.stored(draft, domain.name, each) for each in domain.tests]
        for test, stored in zip(tests[domain.name], domain.tests, strict=True):
            if stored.checksum in encoded:
                test.rows = partial(encoded.get, stored.checksum)
            routes[test] = knowledge.router.route(test.record.features)
            test.want(knowledge, routes[test])
            # Its own expert answers each row too, so that a better router needs no test file.
            test.want(knowledge, [replace(r, shares={domain.name: 1.0}) for r in routes[test]])
    if generate:
        answer_lacking(draft.manifest.settings, knowledge, list(routes), scratch, progress)

    def scored(domain: Domain) -> Domain:
        stored, found = [], []
        for test, old in zip(tests[domain.name], domain.tests, strict=True):
            answers = draft.artifacts.write(test.record.dump_answers())
            stored.append(old.model_copy(update={"answers": answers}))
            found += outcomes(test.record, knowledge, routes[test])
        score = Score.of(domain.name, found, scorer_of(domain))
        return domain.model_copy(update={"tests": tuple(stored), "score": score})

    return tuple(scored(domain) if domain.tests else domain for domain in draft.manifest.domains)
