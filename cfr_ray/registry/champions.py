"""Moving the aliases, and remembering which releases were champion.

MLflow writes one alias at a time, and keeps no history of them. So each move here takes effect
with a single write, and the history is a tag of the registered model.
The caller holds the agent's lock.
"""

import json
import re
from contextlib import suppress

from cfr_ray.errors import NotFoundError
from cfr_ray.registry.damage import require_whole
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.outcomes import NOT_PROMOTED, outcome_of, write_outcome
from cfr_ray.registry.recovery import CHALLENGER_TAG, CHAMPIONS_TAG
from cfr_ray.registry.review import WAITING
from cfr_ray.registry.store import (
    CHALLENGER,
    CHAMPION,
    Registry,
    has_passed,
    versions,
)


def settle(registry: Registry) -> list[int]:
    """Store the aliases as readers see them, and return the champions so far, the present one last.

    This finishes a move that was killed, and records one that was made in MLflow's pages.
    """
    aliases = registry.store_aliases()
    _record_challenger(registry, aliases.get(CHALLENGER, 0))
    if CHAMPION not in aliases:
        return []
    tag, champion = registry.tag(CHAMPIONS_TAG), aliases[CHAMPION]
    earlier = json.loads(tag) if tag else _from_reviews(registry, champion)
    champions = [*(number for number in earlier if number != champion), champion]
    if not tag or champions != earlier:
        remember(registry, champions)
    return champions


def _record_challenger(registry: Registry, number: int) -> None:
    """Keep the challenger's number beside its alias, and end the wait of the one before it."""
    former = registry.tag(CHALLENGER_TAG)
    if former != str(number) and registry.exists():
        if former and int(former):
            end_wait(registry, int(former), NOT_PROMOTED)
        registry.set_tag(CHALLENGER_TAG, str(number))


def end_wait(registry: Registry, number: int, outcome: str) -> None:
    """Say in MLflow what became of a release, if it was waiting for a promotion."""
    with suppress(NotFoundError), registry.mlflow() as client:  # It may have been deleted there.
        if outcome_of(version := registry.version(number)) == WAITING:
            write_outcome(client, version, outcome)


def move(registry: Registry, number: int, aliases: tuple[str, ...]) -> None:
    """Point aliases at a release. Readers take a newer champion as the challenger too."""
    settle(registry)
    for alias in (CHAMPION, CHALLENGER):
        if alias in aliases:
            registry.point(alias, number)
    settle(registry)


def finish_interrupted(registry: Registry, change: str) -> Release | None:
    """Promote the challenger if it is this very change, passed its review, and was never served.

    Earlier versions moved `challenger` before `champion`, so a kill could leave that state.
    """
    champions, head = settle(registry), registry.head()
    if head is None or head.number in champions or head.manifest.change != change:
        return None
    version = registry.version(head.number)
    if has_passed(version) and [_reviewed_against(version.description)] == champions[-1:]:
        require_whole(head)
        move(registry, head.number, (CHAMPION,))
        return head
    return None


def remember(registry: Registry, champions: list[int]) -> None:
    registry.set_tag(CHAMPIONS_TAG, json.dumps(champions[-500:]))  # A server may limit its length.


def _from_reviews(registry: Registry, champion: int) -> list[int]:
    """Work out the champions of an agent that was stored without their list.

    Each review names the champion of its day. A return to an earlier one counts as a rollback.
    """
    seen: list[int] = []
    for version in versions(registry):
        if against := _reviewed_against(version.description):
            seen.append(against)
        if has_passed(version) or version.tags.get("review", "").startswith("Promoted"):
            seen.append(int(version.version))
    champions: list[int] = []
    for number in (*seen, champion):
        if number in champions:
            del champions[champions.index(number) :]
        champions.append(number)
    return champions


def _reviewed_against(description: str | None) -> int | None:
    found = re.search(r"^[A-Z][a-z ]+ against release (\d+):", description or "", re.MULTILINE)
    return int(found[1]) if found else None
