"""Comparisons as MLflow runs. They belong to the agent, and to none of its releases."""

from collections.abc import Iterator, Sequence
from typing import Any

from cfr_ray.config.settings import Settings
from cfr_ray.registry.parameters import comparison_parameters
from cfr_ray.registry.run_data import RunData
from cfr_ray.registry.store import Registry
from cfr_ray.registry.tracking import RunRecord, finish_run, runs_tagged
from cfr_ray.results import Comparison

_KEY_TAG, _FILE = "cfr.comparison", "comparison.json"


def log_comparison(
    registry: Registry,
    key: str,
    comparison: Comparison,
    settings: Settings,
    data: Sequence[RunData],
    began: float,
) -> None:
    points = []
    for method in comparison.methods:
        figures = {f"accuracy/{name}": each for name, each in method.accuracy.items()}
        figures |= method.metrics
        prefix = method.method.replace("++", "pp").replace("+", "_")  # MLflow refuses a plus.
        points += [(f"{prefix}/{name}", each.value, 0) for name, each in figures.items()]
    tags = {"cfr.run": "comparison", _KEY_TAG: key}
    tags |= {f"compared.{name}": "yes" for name in comparison.domains}
    registry.create()
    files = {_FILE: comparison.model_dump_json(indent=1).encode()}
    parameters = comparison_parameters(settings, data)
    finish_run(registry, RunRecord("compare", began, tags, parameters, points, data), files)


def find_comparison(registry: Registry) -> Comparison | None:
    """The newest."""
    return next(comparisons(registry), None)


def comparisons(registry: Registry, key: str | None = None) -> Iterator[Comparison]:
    """Those that were made under this key, or else all. The newest comes first."""
    for run in _runs(registry):
        if run.info.status == "FINISHED" and key in (None, run.data.tags[_KEY_TAG]):
            files = registry.shelf.read(f"{run.info.run_id}/artifacts/evaluation")
            yield Comparison.model_validate_json(files[_FILE])


def runs_comparing(registry: Registry, domain: str) -> list[str]:
    return [run.info.run_id for run in _runs(registry) if f"compared.{domain}" in run.data.tags]


def _runs(registry: Registry) -> Iterator[Any]:
    return runs_tagged(registry, "cfr.run", "comparison")
