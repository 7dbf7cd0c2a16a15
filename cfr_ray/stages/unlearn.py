"""Taking rows or labels out of a domain's moments, as its ledger says that they went in."""

from dataclasses import replace

import numpy as np

from cfr_ray.data.labels import OUT_OF_SCOPE
from cfr_ray.heads.ledger import Ledger
from cfr_ray.heads.moments import HeadMoments
from cfr_ray.routing.familiarity import stranger_distances
from cfr_ray.routing.kind import VIEWS
from cfr_ray.routing.moments import DomainMoments, Features, Groups, Moments, present, take


def head_without(head: HeadMoments, gone: Ledger, features: Features) -> HeadMoments:
    """`features` has a row for each entry of `gone`."""
    answers = gone.current_answers
    answered = np.array([answer is not None for answer in answers])
    if not answered.any():
        return head
    rows = take(features, answered), [*filter(None, answers)], gone.entries["weight"][answered]
    return head - HeadMoments.of(head.kind, *rows)


def router_without(
    moments: DomainMoments, ledger: Ledger, positions: np.ndarray, features: Features
) -> tuple[DomainMoments, Ledger]:
    """Return both without the ledger's entries at `positions`, whose rows have these features."""
    strangers = np.array([ledger.taught(at).given == OUT_OF_SCOPE for at in positions])
    moments = _without_strangers(moments, take(features, strangers))
    for view in moments.keys() & features.keys():
        added = np.array([view in ledger.batch(at).views for at in positions])
        own, old = added & ~strangers & present(features[view]), moments[view]
        rows = features[view][own].astype(np.float64)
        rest = replace(old - Moments.of(rows), quantiles=old.quantiles, strangers=old.strangers)
        if not rest.count:
            del moments[view]
            continue
        if old.groups:
            members = ledger.entries[view]
            rest = replace(rest, groups=_shrunk(old.groups, members, members[positions[own]], rows))
            rest, ledger = _without_empty_groups(rest, ledger, view)
        moments[view] = rest
    return moments, ledger.take(~np.isin(np.arange(len(ledger)), positions))


def without_refused_centres(moments: DomainMoments, ledger: Ledger) -> tuple[DomainMoments, Ledger]:
    """Drop each centre whose rows are all out of scope by now, so that it attracts no more."""
    refused = np.array([answer == OUT_OF_SCOPE for answer in ledger.current_answers], bool)
    moments = dict(moments)
    for view in moments.keys() & VIEWS:
        if groups := moments[view].groups:
            members, counts = ledger.entries[view], groups.counts.copy()
            counts[np.setdiff1d(members[refused & (members >= 0)], members[~refused])] = 0
            emptied = replace(moments[view], groups=Groups(counts, groups.centres))
            moments[view], ledger = _without_empty_groups(emptied, ledger, view)
    return moments, ledger


def _without_strangers(moments: DomainMoments, features: Features) -> DomainMoments:
    """The domain may have changed since a distance was stored, so the nearest one goes."""
    moments = dict(moments)
    for view, distances in stranger_distances(moments, features).items():
        stored = moments[view].strangers
        for distance in distances[: len(stored)]:
            stored = np.delete(stored, np.abs(stored - distance).argmin())
        moments[view] = replace(moments[view], strangers=stored)
    return moments


def _shrunk(groups: Groups, members: np.ndarray, gone: np.ndarray, rows: np.ndarray) -> Groups:
    """`members` has the group of every row in the ledger, and `gone` that of each of `rows`."""
    counts, centres = groups.counts.copy(), groups.centres.copy()
    for group in np.unique(gone[gone >= 0]):
        before, removed = (members == group).sum(), rows[gone == group]
        after = before - len(removed)
        centres[group] = (before * centres[group] - removed.sum(0)) / max(after, 1)
        counts[group] *= after / before
    return Groups(counts, centres)


def _without_empty_groups(moments: Moments, ledger: Ledger, view: str) -> tuple[Moments, Ledger]:
    assert moments.groups is not None
    kept = moments.groups.counts > 0
    groups = Groups(moments.groups.counts[kept], moments.groups.centres[kept])
    if not kept.any():
        groups = Groups(np.array([float(moments.count)]), moments.mean[None])
    moved = ledger.with_centres_moved(view, np.where(kept, kept.cumsum() - 1, -1))
    return replace(moments, groups=groups), moved
