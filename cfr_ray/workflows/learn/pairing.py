"""Scoring a new expert and the champion's on the same rows, where no stored test set can."""

from collections.abc import Collection
from statistics import fmean

import numpy as np

from cfr_ray.config.values import with_values
from cfr_ray.data.rows import Rows
from cfr_ray.data.weights import Weights
from cfr_ray.evaluation.scorers import Scorer, row_kind
from cfr_ray.heads.readout import Readout
from cfr_ray.inference.expert_set import token_limit
from cfr_ray.registry.artifacts import checksum
from cfr_ray.registry.manifest import Domain, Manifest, Paired, Part, Release
from cfr_ray.registry.scoring import scored_tests
from cfr_ray.registry.store import CHAMPION
from cfr_ray.routing.moments import take
from cfr_ray.stages.encoded_split import EncodedSplit
from cfr_ray.stages.store import NewExpert
from cfr_ray.stages.validate import validate
from cfr_ray.workflows.learn.choice import MOST_ANSWERED, spread
from cfr_ray.workflows.learn.job import Job
from cfr_ray.workflows.learn.plan import EncodedDomain


def on_unseen_rows(job: Job, encoded: EncodedDomain, expert: NewExpert) -> Paired | None:
    """Score both experts on the call's test rows or, without any, on its held-out training rows.

    Return None if there are no such rows, or the champion has no expert that can answer them.
    """
    domain, champion = encoded.domain, job.registry.find(CHAMPION)
    old = champion.manifest.domain(domain.name) if champion else None
    if not (champion and old and (old.by_head or encoded.plan.uses_backbone)):
        return None
    longest = max(old.longest_answer, int(encoded.train.rows.index["targets"].max()))
    limit = domain.settings.generate.max_tokens or token_limit(longest)
    settings = with_values(domain.settings, {"generate.max_tokens": limit})

    def accuracy(
        lora: Weights, readout: Readout, rows: Rows, split: EncodedSplit, at: np.ndarray
    ) -> float:
        if readout.head is None:
            asked = rows.take(at), split.rows.take(at.tolist())
            return 100 * fmean(validate(job.context, settings, old.name, lora, readout, *asked)[0])
        scorer, answers = Scorer.of(settings.data), readout.head.predict(take(split.features(), at))
        pairs = zip(answers, rows.take(at), strict=True)
        return 100 * fmean(scorer(own.answer, row.answers, row_kind(row)) for own, row in pairs)

    if len(domain.test):
        rows, split, kind = domain.test, encoded.test, "test"
        at, files = spread(rows, ~rows.out_of_scope, MOST_ANSWERED), expert.weights or {}
        lora = Weights(checksum(files), files.copy)
        after = accuracy(lora, expert.readout, rows, split, at) if len(at) else None
    else:
        rows, split, kind = domain.train, encoded.train, "held-out"
        at = encoded.head.rows if encoded.head else spread(rows, domain.validation, MOST_ANSWERED)
        held = expert.held_out
        after = held.accuracy if held and held.is_current and held.rows == len(at) else None
    if after is None:
        return None
    before = accuracy(champion.expert(old), champion.readout(old), rows, split, at)
    described = f"{len(at):,} {kind} rows" + " (model-labelled)" * bool(rows.model_labelled)
    return Paired(champion=old.expert, rows=described, before=before, after=after)


def without_deleted_tests(domain: Domain) -> Domain:
    """Return the domain without the test sets whose rows a changed LoRA can no longer be asked."""
    tests = tuple(test for test in domain.tests if not test.was_deleted)
    kept = {test.checksum for test in tests}
    parts = {
        name: Part(tests=tuple(each for each in part.tests if each in kept))
        for name, part in domain.parts.items()
    }
    return domain.model_copy(update={"tests": tests, "parts": parts})


def on_shared_tests(job: Job, draft: Release, name: str) -> Manifest:
    """Return the manifest, with both experts also scored on the test sets that both have."""
    champion = job.registry.release(CHAMPION)
    old, new = champion.require_domain(name), draft.require_domain(name)
    shared = {test.checksum for test in old.tests} & {test.checksum for test in new.tests}
    if not shared:
        return draft.manifest
    before, after = (_marks(release, name, shared) for release in (champion, draft))
    paired = Paired(
        champion=old.expert,
        rows=f"{len(after):,} earlier test rows",
        before=100 * fmean(before),
        after=100 * fmean(after),
    )
    new = new.model_copy(update={"paired": (*new.paired, paired)})
    domains = tuple(new if each.name == name else each for each in draft.manifest.domains)
    return draft.manifest.model_copy(update={"domains": domains})


def _marks(release: Release, name: str, checksums: Collection[str]) -> list[float]:
    return [
        outcome.mark(test.scorer)
        for test in scored_tests(release)
        if test.domain == name and test.stored.checksum in checksums
        for outcome in test.outcomes
    ]
