"""Whether a release may become champion, and what a reviewer reads about it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cfr_ray.evaluation.record import HeldOut, Score
from cfr_ray.registry.manifest import Domain, Manifest, Paired, Release

WAITING = "Waiting"
_NAMED, _ROUNDING = 3, 1e-9


@dataclass(frozen=True)
class Verdict:
    promoted: bool
    reason: str
    failed: bool = False
    """Whether a fault held it back, and not `review.mode=manual`."""


class _Pair(NamedTuple):
    name: str
    before: Score | None
    after: Score
    expert: str


def review(manifest: Manifest, champion: Release | None) -> Verdict:
    """Pass a release if no domain is much worse, and every new or changed expert is of use."""
    settings = manifest.settings.review
    old = {domain.name: domain for domain in champion.manifest.domains} if champion else {}
    faults, falls = [], {}
    for name, before, after in _accuracies(manifest, champion):
        if after is None:
            faults.append(f"{name} can no longer be scored, since its test file cannot be read")
        elif (fall := before - after) > _ROUNDING:
            text = f"{name} fell from {before:.1f} to {after:.1f}"
            falls[text] = fall
            if fall > settings.margin + _ROUNDING:
                faults.append(f"{text}, more than review.margin ({settings.margin:g} points)")
    faults += filter(None, (_fault_of_expert(each, old) for each in manifest.domains))
    if settings.mode == "manual":
        return Verdict(False, "; ".join(["review.mode is manual", *faults]))
    if faults:
        return Verdict(False, "; ".join(faults), failed=True)
    if champion is None:
        return Verdict(True, "there was no champion yet")
    if not old:
        return Verdict(True, "there was no earlier domain to compare")
    passed = f"no earlier domain fell by more than {settings.margin:g} points"
    if worst := sorted(falls, key=falls.__getitem__, reverse=True)[:_NAMED]:
        others = [f"{len(falls) - _NAMED} more fell by less"] * (len(falls) > _NAMED)
        passed += f" ({', '.join(worst + others)})"
    return Verdict(True, passed)


def standing_verdict(release: Release, champion: Release | None, note: str) -> Verdict:
    """The verdict on the newest release, for a command that made none. `note` says why not."""
    if champion and champion.number == release.number:
        return Verdict(True, note)
    again = review(release.manifest, champion)
    return Verdict(False, note if again.promoted else f"{note}; {again.reason}", again.failed)


def _accuracies(
    manifest: Manifest, champion: Release | None
) -> Iterator[tuple[str, float, float | None]]:
    """Each domain's accuracy in the champion and now: on test rows, or else on held-out rows."""
    compared, has_other_tests = set(), set()
    for domain in manifest.domains:
        known = champion.manifest.domain(domain.name) if champion else None
        for paired in _paired_with(known, domain):
            compared.add(domain.name)
            if known and _test_sets(known) != _test_sets(domain):
                has_other_tests.add(domain.name)
            yield f"{domain.name}, on {paired.rows},", paired.before, paired.after
    for name, before, after, expert in _pairs(manifest, champion):
        if champion and before and before.accuracy is not None and expert not in has_other_tests:
            compared.add(name)
            both = champion.manifest.settings, manifest.settings
            limits = {each.router_for(expert).min_confidence for each in both}
            # Whoever raises the limit asks for fewer answers, unless that leaves no right one.
            if len(limits) > 1 and after.accuracy:
                yield name, before.unlimited or before.accuracy, after.unlimited or after.accuracy
            else:
                yield name, before.accuracy, after.accuracy
    for domain in manifest.domains:
        known = champion.manifest.domain(domain.name) if champion else None
        if known and known.held_out and domain.held_out and domain.name not in compared:
            name = f"{domain.name}, on held-out training rows,"
            yield name, known.held_out.accuracy, domain.held_out.accuracy


def _paired_with(known: Domain | None, domain: Domain) -> list[Paired]:
    """Return the measurements of a domain's expert beside this earlier one."""
    return [each for each in domain.paired if known and each.champion == known.expert]


def _test_sets(domain: Domain) -> set[str]:
    return {test.checksum for test in domain.tests}


def _fault_of_expert(domain: Domain, old: Mapping[str, Domain]) -> str | None:
    """Why an expert that the champion lacks may not go live."""
    known = old.get(domain.name)
    if known and (known.weights, known.readout) == (domain.weights, domain.readout):
        return None
    if paired := _paired_with(known, domain):
        return None if any(each.after for each in paired) else _none_right(domain)
    is_changed = known is not None or not old.keys().isdisjoint(domain.parts)
    measured = domain.score or domain.held_out
    if is_changed and isinstance(measured, HeldOut) and not measured.is_current:
        measured = None
    if measured is None or measured.accuracy is None:
        unscored = f"{domain.name} has changed, and there are no test rows to score it on"
        return unscored if is_changed else None
    is_new = known is None or known.trainings[0] != domain.trainings[0]
    accuracy = (isinstance(measured, Score) and measured.unlimited) or measured.accuracy
    if is_new and measured.commonest and accuracy <= measured.commonest + _ROUNDING:
        return (
            f"{domain.name} has {accuracy:.1f}% right, which is no better than always "
            f"giving its commonest answer ({measured.commonest:.1f}%)"
        )
    if is_changed and measured.accuracy == 0:
        return _none_right(domain)
    return None


def _none_right(domain: Domain) -> str:
    return f"{domain.name} has changed, and its scorer finds none of its answers right"


def describe(
    manifest: Manifest, champion: Release | None, verdict: Verdict
) -> tuple[str, dict[str, str]]:
    """Return a model version's description, and its tags for the domains whose scores changed.

    MLflow's list shows the description as it is, and a version's page as Markdown with no table
    styles. So it is sentences and a list, which read well in both.
    """
    outcome = "Passed" if verdict.promoted else WAITING
    tags = {"change": manifest.change, "review": f"{outcome}: {verdict.reason}"[:4000]}
    against = f" against release {champion.number}" if champion else ""
    lines = [f"{manifest.change}.\n{outcome}{against}: {verdict.reason}.\n"]
    if not manifest.domains:
        lines.append("It knows no domain.")
    if counts := manifest.corrections:
        lines.append(f"{counts.summary}.\n")
        tags["corrections"] = counts.model_dump_json()
    for name, before, after, expert in _pairs(manifest, champion):
        accuracy = _change(before.accuracy if before else None, after.accuracy)
        routing = _change(before.routing if before else None, after.routing)
        taken = ", ".join(f"{other} ({n})" for other, n in after.traffic.items() if other != expert)
        by_others = f"; rows taken by {taken}" if taken else ""
        lines.append(f"- {name}: accuracy {accuracy}; routing {routing}{by_others}")
        lines += _field_lines(before, after)
        if not before or (before.accuracy, before.routing) != (after.accuracy, after.routing):
            tags |= {f"accuracy.{name}": accuracy, f"routing.{name}": routing}
            tags |= {f"taken_by.{name}": taken[:4000]} if taken else {}
    for domain in manifest.domains:
        known = champion.manifest.domain(domain.name) if champion else None
        for paired in _paired_with(known, domain):
            change = _change(paired.before, paired.after)
            lines.append(f"- {domain.name}: accuracy {change} on {paired.rows}")
        if count := domain.model_labelled:
            lines.append(f"- {domain.name}: {count:,} of {domain.rows:,} rows are model-labelled")
            tags[f"model_labelled.{domain.name}"] = str(count)
        if count := domain.model_labelled_tests:
            lines.append(f"- {domain.name}: {count:,} test rows are model-labelled")
    description = "\n".join(lines).strip()
    if len(description) > 4900:  # MLflow's column holds 5,000 characters.
        description = description[:4900].rpartition("\n")[0] + "\n\nThe tags hold every change."
    return description, tags


def _field_lines(before: Score | None, after: Score) -> list[str]:
    if after.wholly_right is None:
        return []
    old = before.fields if before else {}
    # A field's name is the user's text, and MLflow shows the description as Markdown.
    names = {name: re.sub(r"[`\s]+", " ", name)[:80] for name in after.fields}
    return [
        f"  - wholly right: {_change(before.wholly_right if before else None, after.wholly_right)}",
        *(f"  - `{names[n]}`: {_change(old.get(n), now)}" for n, now in after.fields.items()),
    ]


def _pairs(manifest: Manifest, champion: Release | None) -> Iterator[_Pair]:
    """Each domain, and each that was merged into it, beside its score in the champion."""
    old = {domain.name: domain for domain in champion.manifest.domains} if champion else {}
    parts = {name: part.score for each in old.values() for name, part in each.parts.items()}
    for domain in manifest.domains:
        known = old.get(domain.name)
        is_same = known and known.parts.keys() == domain.parts.keys()
        if domain.score:
            yield _Pair(
                domain.name, known.score if known and is_same else None, domain.score, domain.name
            )
        for name, part in domain.parts.items():
            before = old[name].score if name in old and not is_same else parts.get(name)
            if part.score:
                yield _Pair(f"{name} in {domain.name}", before, part.score, domain.name)


def _change(before: float | None, after: float | None) -> str:
    now = "not scored" if after is None else f"{after:.1f}"
    return now if before is None else f"{before:.1f} → {now}"
