"""MLflow runs. The one behind a release has its data, settings, loss curve and metric matrix."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS

from cfr_ray.data.weights import Files
from cfr_ray.evaluation.metrics import continual_metrics
from cfr_ray.registry.manifest import Domain, Manifest, Release
from cfr_ray.registry.parameters import release_parameters
from cfr_ray.registry.run_data import RunData, data_tags, dataset_inputs
from cfr_ray.registry.store import Registry, pages
from cfr_ray.training.result import TrainingResult

DOMAIN_TAG, _EXPERT_TAG = "cfr.domain", "cfr.expert"
Point = tuple[str, float, int]
"""A metric's name, value and step."""


@dataclass(frozen=True)
class RunRecord:
    """What a run holds."""

    name: str
    began: float
    """When its command began, in seconds since 1970."""
    tags: Mapping[str, str]
    parameters: Mapping[str, Any]
    points: Sequence[Point]
    data: Sequence[RunData]


def log_run(
    registry: Registry,
    manifest: Manifest,
    training: TrainingResult | None,
    skipped: Mapping[str, int],
    data: Sequence[RunData],
    began: float,
) -> str:
    """Return the id of a finished run. `log_scores` adds what needs the release's number."""
    points: list[Point] = [("skipped_rows", sum(skipped.values()), 0)]
    if training and training.losses:
        points += [("training_seconds", training.seconds, 0)]
        points += [("loss", loss, step) for step, loss in enumerate(training.losses, 1)]
        points += [("validation_loss", v, step) for step, v in training.validation_losses.items()]
    tags = {"cfr.run": "release"} | {
        f"skipped/{_key(kind)}": str(count) for kind, count in skipped.items()
    }
    if learned := manifest.domain(manifest.stages[-1].learned or ""):
        tags |= {DOMAIN_TAG: learned.name, _EXPERT_TAG: learned.expert}
    parameters = release_parameters(manifest, data, trained=training is not None)
    return finish_run(registry, RunRecord(manifest.change, began, tags, parameters, points, data))


def log_scores(registry: Registry, run_id: str, release: Release) -> None:
    """Add the scores to a release's run, with release numbers as steps, and the matrix."""
    stages, domains = release.stages, release.manifest.domains
    if not domains:
        return
    points: list[Point] = [
        (f"accuracy/{name}", value, stage.release or release.number)
        for stage in stages
        for name, value in stage.accuracy.items()
        if value is not None
    ]
    summary = continual_metrics([(stage.learned, stage.accuracy) for stage in stages])
    summary |= {f"routing/{d.name}": d.score.routing for d in domains if d.score}
    points += [(key, value, release.number) for key, value in summary.items() if value is not None]
    names = [domain.name for domain in domains]
    matrix = {
        "columns": ["release number" if "release" in names else "release", *names],
        "data": [[stage.release, *map(stage.accuracy.get, names)] for stage in stages],
    }
    write_files(registry, run_id, {"matrix.json": json.dumps(matrix).encode()})
    # MLflow's pages and `load_table` show as a table only a file that this tag lists.
    tables = json.dumps([{"path": "evaluation/matrix.json", "type": "table"}])
    with registry.mlflow() as client:
        client.log_batch(run_id, _metrics(points), tags=[RunTag(MLFLOW_LOGGED_ARTIFACTS, tables)])


def finish_run(registry: Registry, record: RunRecord, files: Files | None = None) -> str:
    """Log a whole run, and return its id."""
    tags = {**record.tags, **data_tags(record.data), "cfr.version": _version()}
    parameters = [Param(key, str(value)) for key, value in record.parameters.items()]
    with registry.mlflow() as client:
        experiment, began = registry.experiment.experiment_id, int(record.began * 1000)
        run_id = str(client.create_run(experiment, began, tags, record.name).info.run_id)
        client.log_batch(run_id, _metrics(record.points), parameters)
        if record.data:
            # A tracking server cannot delete a dataset, so a purge would leave its name there.
            client.log_inputs(run_id, dataset_inputs(record.data, named=not registry.home.server))
        if files:
            write_files(registry, run_id, files)
        client.set_terminated(run_id)
    return run_id


def write_files(registry: Registry, run_id: str, files: Files) -> None:
    registry.shelf.write(f"{run_id}/artifacts/evaluation", files)


def _version() -> str:
    try:
        return version("cfr-ray")
    except PackageNotFoundError:  # A Ray job may run from an uploaded folder.
        return "not installed"


def _metrics(points: Sequence[Point]) -> list[Metric]:
    now = int(time.time() * 1000)
    return [Metric(key, value, now, step) for key, value, step in points]


def runs_tagged(registry: Registry, tag: str, value: str) -> Iterator[Any]:
    """The last to end comes first. `value` is ours, never a user's."""
    if registry.exists():
        with registry.mlflow() as client:
            experiments = [registry.experiment.experiment_id]
            search = partial(client.search_runs, order_by=["attributes.end_time DESC"])
            yield from pages(search, experiments, f"tags.`{tag}` = '{value}'")


def release_runs(registry: Registry) -> list[Any]:
    """Return the runs behind releases, and those of commits that failed. Newest first."""
    return list(runs_tagged(registry, "cfr.run", "release"))


def training_runs(runs: Sequence[Any], domain: Domain) -> list[Any]:
    """Return those of `release_runs` that made a domain's expert, or one that it grew from."""
    found, names = [], set[str]()
    for run in runs:
        if run.info.status != "FINISHED":
            continue
        name = run.data.tags.get(DOMAIN_TAG)
        if name == domain.name and run.data.tags.get(_EXPERT_TAG) == domain.expert:
            names.add(name)
        if name in names:
            found.append(run)
            if run.info.run_name.startswith("merge "):
                names.update(domain.parts)
            elif not run.info.run_name.startswith("extend "):
                names.remove(name)  # It was trained afresh, so no older run went into it.
    return found


def copy_training(registry: Registry, run: Any) -> None:
    """Copy a run's data, settings and loss curves, and nothing that it has on other domains."""
    info, params = run.info, run.data.params
    with registry.mlflow() as client:
        tags = {key: text for key, text in run.data.tags.items() if key != MLFLOW_LOGGED_ARTIFACTS}
        copy = client.create_run(info.experiment_id, info.start_time, tags).info.run_id
        client.log_inputs(copy, run.inputs.dataset_inputs)
        curves = (
            client.get_metric_history(info.run_id, key) for key in ("loss", "validation_loss")
        )
        client.log_batch(
            copy,
            [Metric(p.key, p.value, p.timestamp, p.step) for curve in curves for p in curve],
            [Param(key, value) for key, value in params.items() if not key.startswith("domains.")],
        )
        client.set_terminated(copy, end_time=info.end_time)


def loss_curve(registry: Registry, expert: str) -> list[float]:
    """Return the losses of an expert's training. There are none if it was not trained here."""
    for run in runs_tagged(registry, _EXPERT_TAG, expert):
        with registry.mlflow() as client:
            points = client.get_metric_history(run.info.run_id, "loss")
        if points:  # A later correction may have kept the expert, and taken no step.
            return [point.value for point in sorted(points, key=lambda point: point.step)]
    return []


def _key(text: str) -> str:
    return "".join(c if c.isalnum() or c in " -" else "" for c in text)[:200]
