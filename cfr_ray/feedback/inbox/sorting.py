"""A log's cases, sorted by what they need, and the summary of them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from cfr_ray.errors import InputError
from cfr_ray.feedback.inbox.cases import Case, cases_of, distinct
from cfr_ray.feedback.inbox.drift import Limits, drift_of, stored_limits
from cfr_ray.feedback.inbox.groups import MOST_GROUPED, find_groups
from cfr_ray.feedback.inbox.topics import Topics, domain_name
from cfr_ray.feedback.inbox.viewer import Viewer, visible_part
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.feedback.log.lines import LoggedRequest, models_digest
from cfr_ray.feedback.log.reading import read_log
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.some_domains import only_domains
from cfr_ray.results import Doubtful, Drift, Group, Inbox, ReleaseUse

MOST_DOUBTFUL = 200
_EXAMPLES = 5


@dataclass(frozen=True)
class CaseGroup:
    """Requests that are alike."""

    cases: list[Case]
    topic: str
    domain: str | None
    """The domain that they named. Without one, they may be a new domain."""
    learn_as: str
    """That domain, or a name for the new one."""

    @property
    def labelled(self) -> list[Case]:
        """Those that have an answer and no domain. With a domain, they are corrections."""
        return [case for case in self.cases if case.answer and not case.domain]


@dataclass(frozen=True)
class SortedCases:
    """But for `everything`, each prompt is there once."""

    experts: ExpertSet
    everything: list[Case]
    corrections: dict[str, list[Case]]
    learned: list[Case]
    confirmed: list[Case]
    doubtful: list[Case]
    without_domain: list[Case]
    groups: dict[str, CaseGroup]
    ungrouped: CaseGroup
    """Those that no domain takes, and that are in no group."""
    drift: dict[str, Drift]
    warnings: list[str]

    def lists(self) -> dict[str, list[Case]]:
        """Return the cases by the name of their list. Each that has feedback is on one at least.

        `other` has the feedback that needs nothing more, such as that on a repeated request.
        """
        lists = {
            "doubtful": self.doubtful,
            "corrections": [case for cases in self.corrections.values() for case in cases],
            **{name: group.cases for name, group in self.groups.items()},
            "ungrouped": self.ungrouped.cases,
            "right": self.confirmed,
            "learned": self.learned,
        }
        listed = {case for cases in lists.values() for case in cases}
        return lists | {"other": [c for c in self.everything if c.feedback and c not in listed]}

    def summary(self) -> Inbox:
        recent = [case for case in self.everything if case.is_recent]
        repeats = Counter(case.prompt for case in recent)
        return Inbox(
            release=self.experts.release,
            requests=len(recent),
            by_teacher=sum(case.by_teacher for case in recent),
            corrections={name: len(cases) for name, cases in self.corrections.items()},
            learned=len(self.learned),
            doubtful=[*map(_doubtful, self.doubtful[:MOST_DOUBTFUL])],
            doubtful_count=len(self.doubtful),
            drift=self.drift,
            turned_away=len(self.without_domain),
            groups=[_group(name, group, repeats) for name, group in self.groups.items()],
            ungrouped=len(self.ungrouped.cases),
            labelled=len(self.ungrouped.labelled),
            confirmed=len(self.confirmed),
            releases=[
                _use(number, [case for case in recent if case.request.release == number])
                for number in sorted({case.request.release for case in recent})
            ],
            warnings=self.warnings,
        )


def sort_cases(
    folder: LogFolder,
    agent: str,
    release: Release,
    days: float | None = None,
    known_limits: dict[str, Limits] | None = None,
    viewer: Viewer | None = None,
) -> SortedCases:
    """Sort a log against `release`: what it has learned, or now takes, needs nobody."""
    release = only_domains(release, viewer.domains if viewer else None)
    manifest, experts = release.manifest, release.expert_set()
    since = 0 if days is None else time.time() - days * 86400
    log = read_log(folder, agent, models_digest(manifest.settings), since)
    if viewer:
        log = visible_part(log, viewer)
    everything, warnings = cases_of(log, manifest, experts), log.warnings
    logged = {(request.id, request.index) for request in (*log.requests, *log.older)}
    if lost := {(f.id, f.index) for f in log.feedback} - logged:
        warnings.append(
            f"Left out the feedback on {len(lost):,} replies that are not in the log, such as "
            f"{min(lost)[0]}. They are still streaming, or were deleted or never written."
        )
    cases, corrections = distinct(everything), dict[str, list[Case]]()
    for case in cases:
        if case.domain and case.is_correction and not case.is_learned:
            corrections.setdefault(case.domain, []).append(case)
    for name in sorted(corrections.keys() - experts.experts.keys()):
        warnings.append(f"{name} has corrections, and release {release.number} does not know it.")
    unknown = [case for case in cases if case.lacks_domain or case.is_unfamiliar]
    if len(unknown) > MOST_GROUPED:
        warnings.append(f"Grouped the newest {MOST_GROUPED:,} of the unfamiliar requests.")
    groups, ungrouped = _grouped(unknown, Topics(cases), experts)
    try:
        limits = stored_limits(release, {} if known_limits is None else known_limits)
    except InputError as error:  # An export has no moments.
        limits = {}
        warnings.append(f"Drift is not measured against the stored quantiles: {error}")
    recent = [case for case in cases if case.is_recent]
    latest_first = sorted(cases, key=lambda case: -case.said_at)
    return SortedCases(
        experts=experts,
        everything=everything,
        corrections=dict(sorted(corrections.items())),
        learned=[case for case in latest_first if case.is_learned],
        confirmed=[case for case in latest_first if case.is_confirmed and not case.is_learned],
        doubtful=sorted((case for case in cases if case.doubt), key=_urgency),
        without_domain=[case for case in unknown if case.lacks_domain],
        groups={f"group-{number}": group for number, group in enumerate(groups, 1)},
        ungrouped=ungrouped,
        drift={
            name: drift_of([case for case in recent if case.is_for == name], limits.get(name, {}))
            for name in experts.experts
        },
        warnings=warnings,
    )


def _grouped(
    unknown: Sequence[Case], topics: Topics, experts: ExpertSet
) -> tuple[list[CaseGroup], CaseGroup]:
    """Return the groups, the largest first, and the rest. Each named domain has its own."""
    kept = set(sorted(unknown, key=lambda case: not case.answer)[:MOST_GROUPED])
    by_domain: dict[str | None, list[Case]] = {}
    for case in unknown:
        if case in kept:
            by_domain.setdefault(case.domain, []).append(case)
    found = [group for own in by_domain.values() for group in find_groups(own, experts.router)]
    found.sort(key=lambda group: -len(group))
    taken = {*experts.experts, *experts.merged_into}
    groups = []
    for cases in found:
        topic, domain = topics.of(cases), cases[0].domain
        taken.add(name := domain or domain_name(topic, taken))
        groups.append(CaseGroup(cases, topic, domain, name))
    grouped = {case for cases in found for case in cases}
    rest = sorted((c for c in unknown if c not in grouped), key=lambda case: not case.feedback)
    labelled = [case for case in rest if case.answer and not case.domain]
    topic = topics.of(labelled) if labelled else ""
    return groups, CaseGroup(rest, topic, None, domain_name(topic, taken))


def _urgency(case: Case) -> tuple[bool, float]:
    """What a user complained of, and then the least sure."""
    confidence = case.request.confidence
    return case.feedback is None, 1 if confidence is None else confidence


def _shown(request: LoggedRequest) -> str:
    return " ".join([*(f"[images/{name}]" for name in request.images), request.question]).strip()


def _doubtful(case: Case) -> Doubtful:
    request = case.request
    return Doubtful(
        id=request.id,
        index=request.index,
        question=_shown(request),
        answer=request.answer,
        expert=request.expert,
        confidence=request.confidence,
        release=request.release,
        reason=case.doubt or "",
    )


def _group(name: str, group: CaseGroup, repeats: Mapping[object, int]) -> Group:
    cases = group.cases
    spread = (cases[(2 * at + 1) * len(cases) // (2 * _EXAMPLES)] for at in range(_EXAMPLES))
    return Group(
        name=name,
        topic=group.topic,
        domain=group.domain,
        size=len(cases),
        requests=sum(max(1, repeats[case.prompt]) for case in cases),
        labelled=sum(bool(case.answer) for case in cases),
        nearest=Counter(case.is_for for case in cases).most_common(1)[0][0],
        examples=[_shown(case.request) for case in spread],
    )


def _use(release: int, cases: Sequence[Case]) -> ReleaseUse:
    verdicts = Counter(case.feedback.verdict for case in cases if case.feedback)
    own = (case.request.confidence for case in cases if not case.by_teacher)
    confidences = [each for each in own if each is not None]
    return ReleaseUse(
        release=release,
        requests=len(cases),
        turned_away=sum(case.was_turned_away for case in cases),
        confidence=fmean(confidences) if confidences else None,
        feedback={verdict: verdicts[verdict] for verdict in ("good", "bad", "corrected")},
    )
