"""Working out again the aliases and the tag that someone has removed in MLflow's pages."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from cfr_ray.registry.artifacts import Shelf
from cfr_ray.registry.outcomes import outcome_of, says_unserved
from cfr_ray.registry.review import WAITING

CHAMPIONS_TAG = "cfr.champions"
"""The releases that were champion, the present one last."""
CHALLENGER_TAG = "cfr.challenger"
"""The challenger's number, or 0 while the agent's first release is being made."""


def recorded_champion(tags: Mapping[str, str], live: Sequence[Any]) -> int | None:
    """Return the latest champion among the live model versions, which come oldest first."""
    numbers = [int(version.version) for version in live]
    if CHAMPIONS_TAG in tags:
        champions = [number for number in json.loads(tags[CHAMPIONS_TAG]) if number in numbers]
    elif CHALLENGER_TAG in tags:  # No release has passed its review yet.
        champions = []
    else:
        champions = [int(version.version) for version in live if not says_unserved(version)]
    return champions[-1] if champions else None


def recorded_challenger(tags: Mapping[str, str], live: Sequence[Any]) -> int | None:
    """Return the live release that was the challenger, or None if that was the champion."""
    numbers = [int(version.version) for version in live]
    if CHALLENGER_TAG in tags:
        number = int(tags[CHALLENGER_TAG])
        return number if number in numbers else None
    return numbers[-1] if live and outcome_of(live[-1]) == WAITING else None


def run_holding(manifests: Collection[str], runs: Iterable[Any], shelf: Shelf) -> str | None:
    """Return the run that has one of these manifests among its artifacts.

    An agent with no release has no manifest, and then the run's name tells.
    """
    for run in runs:
        if "cfr.run" in run.data.tags:  # It is a release's or a comparison's.
            continue
        run_id = str(run.info.run_id)
        if not manifests and run.info.run_name == "artifacts":
            return run_id
        if any(name in manifests for name in shelf.names(f"{run_id}/artifacts")):
            return run_id
    return None
