"""Scoring a release from its stored records, with no model loaded."""

from collections.abc import Sequence
from dataclasses import replace

from cfr_ray.configuration import Choices
from cfr_ray.engine import Knowledge
from cfr_ray.errors import NotFoundError
from cfr_ray.evaluation.record import Outcome, Record, Score, answerer
from cfr_ray.evaluation.scorers import Scorer
from cfr_ray.registry.manifest import Domain, Release, Stage, StoredTest
from cfr_ray.registry.releases import ReleaseReader
from cfr_ray.routing.router import Route
from cfr_ray.settings import DataSettings


def read_record(release: Release, domain: str, stored: StoredTest) -> Record:
    read, what = release.artifacts.read, f"the test record of {domain}"
    return Record.load(read(stored.features, what), read(stored.answers, what))


def answer_key(knowledge: Knowledge, route: Route) -> str:
    return answerer(knowledge.mix(route), knowledge.shared)


def outcomes(record: Record, knowledge: Knowledge, routes: Sequence[Route]) -> list[Outcome]:
    return [
        Outcome(
            route.expert, answers.get(answer_key(knowledge, route)), references, kind, route.nearest
        )
        for route, answers, references, kind in zip(
            routes, record.answers, record.references, record.kinds, strict=True
        )
    ]


def scorer_of(domain: Domain, choices: Choices | None = None) -> Scorer:
    """The scorer that the domain was learned with, unless this call names another."""
    asked = choices.scoring(domain.name) if choices else {}
    data = DataSettings(**domain.tests[-1].data.model_dump() | asked)
    return Scorer(data.scorer, data.tolerance)


def rescored(reader: ReleaseReader, release: Release, choices: Choices) -> Release:
    """The release as other scorers see it. A stage whose release has ended has no figures."""
    domains = release.manifest.domains
    scorers = {domain.name: scorer_of(domain, choices) for domain in domains if domain.tests}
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
    knowledge, scores = release.knowledge(), {}
    for domain in release.manifest.domains:
        if domain.name in scorers and domain.tests:
            found = []
            for record in (read_record(release, domain.name, test) for test in domain.tests):
                found += outcomes(record, knowledge, knowledge.router.route(record.features))
            scores[domain.name] = Score.of(domain.name, found, scorers[domain.name])
    return scores
