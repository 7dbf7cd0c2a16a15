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
from cfr_ray.feedback.log.folder import LogFolder
from cfr_ray.feedback.log.lines import LoggedRequest, models_digest
from cfr_ray.feedback.log.reading import read_log
from cfr_ray.inference.expert_set import ExpertSet
from cfr_ray.registry.manifest import Release
from cfr_ray.results import Doubtful, Drift, Group, Inbox, ReleaseUse

MOST_DOUBTFUL = 200
_EXAMPLES = 5


@dataclass(frozen=True)
class SortedCases:
    """But for `recent`, each prompt is there once."""

    experts: ExpertSet
    recent: list[Case]
    corrections: dict[str, list[Case]]
    learned: int
    doubtful: list[Case]
    without_domain: list[Case]
    groups: dict[str, list[Case]]
    drift: dict[str, Drift]
    warnings: list[str]

    @property
    def labelled(self) -> list[Case]:
        """Those that have an answer, but neither a domain nor a group."""
        grouped = {case for group in self.groups.values() for case in group}
        return [case for case in self.without_domain if case.answer and case not in grouped]

    def summary(self) -> Inbox:
        repeats = Counter(case.prompt for case in self.recent)
        return Inbox(
            release=self.experts.release,
            requests=len(self.recent),
            corrections={name: len(cases) for name, cases in self.corrections.items()},
            learned=self.learned,
            doubtful=[*map(_doubtful, self.doubtful[:MOST_DOUBTFUL])],
            doubtful_count=len(self.doubtful),
            drift=self.drift,
            turned_away=len(self.without_domain),
            groups=[_group(name, cases, repeats) for name, cases in self.groups.items()],
            labelled=len(self.labelled),
            releases=[
                _use(number, [case for case in self.recent if case.request.release == number])
                for number in sorted({case.request.release for case in self.recent})
            ],
            warnings=self.warnings,
        )


def sort_cases(
    folder: LogFolder,
    agent: str,
    release: Release,
    days: float | None = None,
    known_limits: dict[str, Limits] | None = None,
) -> SortedCases:
    """Against `release`: what it has learned, or now takes, needs nobody."""
    manifest, experts = release.manifest, release.expert_set()
    since = 0 if days is None else time.time() - days * 86400
    log = read_log(folder, agent, models_digest(manifest.settings), since)
    everything, warnings = cases_of(log, manifest, experts), log.warnings
    if lost := {(f.id, f.index) for f in log.feedback} - {case.key for case in everything}:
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
    without_domain = sorted((c for c in cases if c.lacks_domain), key=lambda case: not case.answer)
    if len(without_domain) > MOST_GROUPED:
        warnings.append(f"Grouped the newest {MOST_GROUPED:,} of the requests without a domain.")
    groups = find_groups(without_domain[:MOST_GROUPED], experts.router)
    try:
        limits = stored_limits(release, {} if known_limits is None else known_limits)
    except InputError as error:  # An export has no moments.
        limits = {name: {} for name in experts.experts}
        warnings.append(f"Drift is not measured against the stored quantiles: {error}")
    return SortedCases(
        experts,
        [case for case in everything if case.is_recent],
        dict(sorted(corrections.items())),
        sum(case.is_learned for case in cases),
        sorted((case for case in cases if case.doubt), key=_urgency),
        without_domain,
        {f"group-{number}": group for number, group in enumerate(groups, 1)},
        {
            name: drift_of([c for c in cases if c.is_recent and c.route.nearest == name], own)
            for name, own in limits.items()
        },
        warnings,
    )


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


def _group(name: str, cases: Sequence[Case], repeats: Mapping[object, int]) -> Group:
    spread = (cases[(2 * at + 1) * len(cases) // (2 * _EXAMPLES)] for at in range(_EXAMPLES))
    return Group(
        name=name,
        size=len(cases),
        requests=sum(max(1, repeats[case.prompt]) for case in cases),
        labelled=sum(bool(case.answer) for case in cases),
        nearest=Counter(case.route.nearest for case in cases).most_common(1)[0][0],
        examples=[_shown(case.request) for case in spread],
    )


def _use(release: int, cases: Sequence[Case]) -> ReleaseUse:
    verdicts = Counter(case.feedback.verdict for case in cases if case.feedback)
    confidences = [each for case in cases if (each := case.request.confidence) is not None]
    return ReleaseUse(
        release=release,
        requests=len(cases),
        turned_away=sum(case.was_turned_away for case in cases),
        confidence=fmean(confidences) if confidences else None,
        feedback={verdict: verdicts[verdict] for verdict in ("good", "bad", "corrected")},
    )
