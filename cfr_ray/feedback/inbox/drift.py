"""Whether a domain's requests lie further from it than its own unseen rows did."""

from collections.abc import Mapping, Sequence

from scipy.stats import binom

from cfr_ray.feedback.inbox.cases import Case
from cfr_ray.registry.manifest import Release
from cfr_ray.results import Drift
from cfr_ray.routing.familiarity import TAILS
from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import PackedMoments

TAIL = 0.1
_QUANTILE = TAILS.tolist().index(TAIL)
_TIMES, _BY_CHANCE = 2, 0.01
_FEWEST_TURNED_AWAY = 10
_ROUNDING = 1e-3
"""The log's features have 16 bits."""

Limits = Mapping[str, float]
"""By view, the distance beyond which `TAIL` of a domain's unseen rows lay."""


def stored_limits(release: Release, known: dict[str, Limits]) -> dict[str, Limits]:
    """By domain. `known` holds them by the checksum of their moments, which are large."""
    for domain in release.manifest.domains:
        if domain.moments not in known:
            moments = PackedMoments(release.moments(domain).read())
            quantiles = {view: moments[view].quantiles for view in VIEWS if view in moments}
            known[domain.moments] = {v: q[_QUANTILE] for v, q in quantiles.items() if len(q)}
    return {domain.name: known[domain.moments] for domain in release.manifest.domains}


def drift_of(cases: Sequence[Case], limits: Limits) -> Drift:
    """`cases` are the distinct requests for which the domain is the nearest.

    Unrelated ones are left out of `far`, or any stray traffic would show as its drift.
    """
    taken = [case for case in cases if case.route.expert]
    measured = [case for case in cases if case.is_related and case.view in limits]
    far = sum(case.distance > limits[case.view] + _ROUNDING for case in measured)
    has_moved = far > _TIMES * TAIL * len(measured) and (
        binom.sf(far - 1, len(measured), TAIL) < _BY_CHANCE
    )
    away = len(cases) - len(taken)
    return Drift(
        requests=len(cases),
        far=100 * far / len(measured) if measured else None,
        expected=100 * TAIL,
        turned_away=100 * away / len(cases) if cases else None,
        drifted=bool(has_moved or (away >= _FEWEST_TURNED_AWAY and away > len(taken))),
    )
