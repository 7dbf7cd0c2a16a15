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
_STRAYS_AN_UNRELATED = 0.5
"""The unusual requests that are put down to other topics, for each that is clearly unrelated."""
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
    """Measure a domain's drift, from the distinct requests that named it or are nearest to it.

    Unrelated requests are no sign of drift. Some of them always fall within the domain's limit,
    where they look unusual, so the test allows for those in proportion to the ones beyond it.
    """
    related = [case for case in cases if case.is_related]
    strays = int(_STRAYS_AN_UNRELATED * (len(cases) - len(related)))
    taken = sum(case.is_taken for case in cases)
    measured = [case for case in related if case.view in limits]
    far = sum(case.distance > limits[case.view] + _ROUNDING for case in measured)
    near_misses = len(related) - taken - strays
    is_refusing = near_misses >= _FEWEST_TURNED_AWAY and near_misses > taken
    return Drift(
        requests=len(cases),
        far=100 * far / len(measured) if measured else None,
        expected=100 * TAIL,
        turned_away=100 * (len(cases) - taken) / len(cases) if cases else None,
        drifted=is_refusing or _is_too_many(far - strays, len(measured) - strays),
    )


def _is_too_many(far: int, total: int) -> bool:
    if far <= max(0, _TIMES * TAIL * total):
        return False
    return bool(binom.sf(far - 1, total, TAIL) < _BY_CHANCE)
