"""What became of a release that waited, as its model version says it in MLflow."""

from typing import Any

from mlflow import MlflowClient

from cfr_ray.registry.review import WAITING

PROMOTED, DISCARDED, NOT_PROMOTED = "Promoted", "Discarded", "Not promoted"
_UNSERVED = (WAITING, DISCARDED, NOT_PROMOTED)


def outcome_of(version: Any) -> str:
    """Return the first words of a version's review, such as `Passed` or `Waiting`."""
    return str(version.tags.get("review", "")).partition(":")[0]


def says_unserved(version: Any) -> bool:
    """Return whether a version's review says that it has never been champion."""
    return outcome_of(version) in _UNSERVED


def write_outcome(client: MlflowClient, version: Any, outcome: str) -> None:
    """Replace the outcome in a version's description and tag. The review's reason stays."""
    old, name, number = outcome_of(version), version.name, str(version.version)
    if version.description:
        description = version.description.replace(f"\n{old}", f"\n{outcome}", 1)
        client.update_model_version(name, number, description)
    review = version.tags["review"].replace(old, outcome, 1)
    client.set_model_version_tag(name, number, "review", review)
