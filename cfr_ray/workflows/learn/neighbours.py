"""How a new domain lies among those that the agent knows, found before it trains."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cfr_ray.config.command_line import cfr_command
from cfr_ray.errors import StorageError
from cfr_ray.registry.manifest import Manifest, Release
from cfr_ray.routing.familiarity import FEWEST_SUBJECTS
from cfr_ray.routing.router import Router
from cfr_ray.runtime.executor import Executor
from cfr_ray.stages.encoded_split import EncodedSplit, SomeRows
from cfr_ray.workflows.learn.checks import CheckedDomain

_TAKEN_PERCENT = 5
_OVERLAPS = 0.3
"""Half of the rows of a copy are typical of the original, and a few of a related domain's."""


@dataclass(frozen=True)
class Neighbours:
    nearest: Sequence[str] = ()
    """The other domains, nearest first."""
    overlaps: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls, executor: Executor, base: Release | None, name: str, split: EncodedSplit
    ) -> "Neighbours":
        try:
            if base and any(domain.name != name for domain in base.manifest.domains):
                return executor.submit_central(_find, base.router(), name, split.sample()).result()
        except StorageError:  # The release that this learn makes has a new router.
            pass
        return cls()

    def warnings(self, domain: CheckedDomain, earlier_rows: int) -> list[str]:
        found, name = [], domain.name
        if domain.settings.router_for(name).by_name:
            return []
        subjects = len(np.unique(domain.train.subjects))
        if subjects + earlier_rows < FEWEST_SUBJECTS:
            taken = (
                f", and may take some of {self.nearest[0]}, which it overlaps most"
                if self.nearest
                else ""
            )
            found.append(
                f"{name} has only {subjects} distinct prompts or images. With fewer than "
                f"{FEWEST_SUBJECTS}, the router cannot tell well which rows are its own{taken}."
            )
        for other, share in self.overlaps.items():
            if share >= _OVERLAPS:
                found.append(
                    f"{name} overlaps {other}: {share:.0%} of its rows look like typical rows of "
                    f"{other}, so the router cannot tell the two apart. Add them to it with "
                    f"{other}=DATA --extend, or give each domain a system prompt of its own. "
                    + about_by_name(name)
                )
        return found


def about_taken_rows(manifest: Manifest, name: str) -> list[str]:
    """Warnings for the domains that take many of this one's test rows, or lose many to it."""
    scores = {domain.name: domain.score for domain in manifest.domains if domain.score}
    found = []
    for other in (domain.name for domain in manifest.domains if domain.name != name):
        pairs = [(a, b) for a, b in ((name, other), (other, name)) if a in scores]
        share, owner, taker = max(((scores[a].share(b), a, b) for a, b in pairs), default=(0, 0, 0))
        if share >= _TAKEN_PERCENT:
            taken = f"{taker} takes {share:.0f}% of the test rows of {owner}."
            found.append(f"{taken} {about_by_name(name)}")
    return found


def about_by_name(name: str) -> str:
    return f"If they overlap on purpose, have callers name {name}, and run: " + cfr_command(
        "reroute", "--set", f"domains.{name}.router.by_name=true"
    )


def _find(router: Router, name: str, rows: SomeRows) -> Neighbours:
    features = rows.features()
    order = [router.names[at] for at in router.costs(features).mean(0).argsort()]
    # A domain with its own system prompt can be told apart by that.
    has_own = "system" in features and not router.reads_prompt
    taken = router.selected_by_system(features) if has_own else set(order)
    overlaps = {n: share for n, share in router.overlaps(features).items() if n in taken - {name}}
    return Neighbours([other for other in order if other != name], overlaps)
