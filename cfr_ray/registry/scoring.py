"""Scoring a release from its stored records, with no model loaded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cfr_ray.config.requested import RequestedSettings
from cfr_ray.config.settings import DataSettings
from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.errors import NotFoundError
from cfr_ray.evaluation.record import Outcome, Record, Score
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.heads.calibration import log_odds
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.registry.manifest import Domain, Release, Stage, StoredTest
from cfr_ray.registry.migration import migrated_record
from cfr_ray.registry.releases import ReleaseReader
from cfr_ray.routing.router import Route


def read_record(release: Release, domain: str, stored: StoredTest) -> Record:
    read, what = release.artifacts.read, f"the test record of {domain}"
    max_tokens = release.manifest.settings.generate.max_tokens
    answers = migrated_record(read(stored.answers, what), max_tokens, stored.source)
    return Record.load(read(stored.features, what), answers)


def outcomes(record: Record, expert_set: ExpertSet, routes: Sequence[Route]) -> list[Outcome]:
    return [_outcome(record, expert_set, row, route) for row, route in enumerate(routes)]


def _outcome(record: Record, expert_set: ExpertSet, row: int, route: Route) -> Outcome:
    answer, evidence, top, cut = None, math.nan, 0.0, False
    fields: dict[str, float | None] = {}
    readout = expert_set.readout_of(route.expert)
    if readout.head:
        answer, evidence, top, _ = expert_set.predict(route, record.row(row))
    elif not expert_set.needs_backbone(route):
        answer = expert_set.refusal(route)
    elif stored := record.stored(row, mix := expert_set.mix(route), expert_set.limit(route)):
        answer, cut = readout.shown(stored.text), stored.cut
        if stored.log_chance is not None and len(mix) == 1 and not cut:
            evidence = log_odds(stored.log_chance)
            fields = expert_set.field_confidences(route, stored.fields, route.certainty)
    chance = expert_set.confidence(route, evidence, top)
    confidence = None if chance is None else chance * route.certainty
    references, kind = record.references[row], record.kinds[row]
    given = Outcome(
        route.expert,
        answer,
        references,
        kind,
        route.nearest,
        confidence,
        cut,
        fields=fields,
        is_refusal=not (readout.head or expert_set.needs_backbone(route)),
        verdicts=record.verdicts,
    )
    if answer is None or route.expert is None:
        return given
    refused = Outcome(
        None, expert_set.router.settings.fallback, references, kind, route.expert, is_refusal=True
    )
    if answer == OUT_OF_SCOPE:
        return refused
    is_unsure = (confidence or 0) < expert_set.min_confidence(route)
    return replace(refused, withheld=given) if is_unsure else given


@dataclass(frozen=True)
class ScoredTest:
    """One stored test set under one release."""

    domain: str
    stored: StoredTest
    record: Record
    routes: Sequence[Route]
    outcomes: Sequence[Outcome]
    scorer: Scorer


def scored_tests(
    release: Release, requested: RequestedSettings | None = None
) -> Iterator[ScoredTest]:
    expert_set = release.expert_set()
    for domain in release.manifest.domains:
        for stored in domain.tests:
            record = read_record(release, domain.name, stored)
            routes = expert_set.route_as_for(domain.name, record.features)
            found, scorer = outcomes(record, expert_set, routes), scorer_of(domain, requested)
            yield ScoredTest(domain.name, stored, record, routes, found, scorer)


def scorer_of(domain: Domain, requested: RequestedSettings | None = None) -> Scorer:
    """The scorer that the domain was learned with, unless this call names another."""
    asked = requested.scoring(domain.name) if requested else {}
    stored = domain.tests[-1].data if domain.tests else domain.trainings[-1].settings.data
    data = DataSettings(**stored.model_dump() | asked)
    return Scorer.of(data, domain.name, *domain.parts)


def rescored(reader: ReleaseReader, release: Release, requested: RequestedSettings) -> Release:
    """The release as other scorers see it. A stage whose release has ended has no figures."""
    domains = release.manifest.domains
    scorers = {domain.name: scorer_of(domain, requested) for domain in domains if domain.tests}
    stages: list[Stage] = []
    for stage in release.stages:
        try:
            scores = _scores(reader.release(stage.release or release.number), scorers)
        except NotFoundError:
            scores = {}
        accuracy = {n: scores[n].accuracy if n in scores else None for n in stage.accuracy}
        stages.append(stage.model_copy(update={"accuracy": accuracy}))
    changes = {
        "domains": tuple(d.model_copy(update={"score": scores.get(d.name)}) for d in domains),
        "stages": tuple(stages),
    }
    return replace(release, manifest=release.manifest.model_copy(update=changes))


def _scores(release: Release, scorers: dict[str, Scorer]) -> dict[str, Score]:
    found: dict[str, list[Outcome]] = {}
    for test in scored_tests(release):
        found.setdefault(test.domain, []).extend(test.outcomes)
    return {name: Score.of(name, found[name], scorers[name]) for name in found if name in scorers}
