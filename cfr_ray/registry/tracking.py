"""MLflow runs. The one behind a release has its settings, loss curve and metric matrix."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlflow.entities import Metric, Param

from cfr_ray.config.settings import Settings
from cfr_ray.config.values import flatten
from cfr_ray.data.weights import Files
from cfr_ray.evaluation.metrics import continual_metrics
from cfr_ray.registry.manifest import Domain, Manifest
from cfr_ray.registry.store import Registry, pages
from cfr_ray.training.result import TrainingResult

DOMAIN_TAG, _EXPERT_TAG = "cfr.domain", "cfr.expert"


def log_run(
    registry: Registry,
    manifest: Manifest,
    training: TrainingResult | None,
    skipped: Mapping[str, int],
) -> str:
    """Return the id of a finished run. The loss is plotted by step, and accuracy by stage."""
    training = training or TrainingResult({})
    points = [("loss", loss, step) for step, loss in enumerate(training.losses, 1)]
    points += [("validation_loss", loss, step) for step, loss in training.validation_losses.items()]
    for step, stage in enumerate(manifest.stages, 1):
        scored = {name: value for name, value in stage.accuracy.items() if value is not None}
        points += [(f"accuracy/{name}", value, step) for name, value in scored.items()]
    summary = continual_metrics([(stage.learned, stage.accuracy) for stage in manifest.stages])
    summary |= {f"routing/{d.name}": d.score.routing for d in manifest.domains if d.score}
    summary["skipped_rows"] = sum(skipped.values())
    step = len(manifest.stages)
    points += [(key, value, step) for key, value in summary.items() if value is not None]

    tags = {"cfr.run": "release"} | {
        f"skipped/{_key(kind)}": str(count) for kind, count in skipped.items()
    }
    if learned := manifest.domain(manifest.stages[-1].learned or ""):
        tags |= {DOMAIN_TAG: learned.name, _EXPERT_TAG: learned.expert}
    names = [domain.name for domain in manifest.domains]
    matrix = {
        "columns": names,
        "data": [[s.accuracy.get(n) for n in names] for s in manifest.stages],
    }
    files = {"matrix.json": json.dumps(matrix).encode()}
    return finish_run(registry, manifest.change, tags, points, manifest.settings, files)


def finish_run(
    registry: Registry,
    name: str,
    tags: dict[str, str],
    points: Sequence[tuple[str, float, int]],
    settings: Settings,
    files: Files,
) -> str:
    now = int(time.time() * 1000)
    with registry.mlflow() as client:
        run = client.create_run(registry.experiment.experiment_id, now, tags, name).info
        client.log_batch(
            run.run_id,
            [Metric(key, value, now, step) for key, value, step in points],
            [Param(key, str(value)) for key, value in flatten(settings.model_dump())],
        )
        registry.shelf.write(f"{run.run_id}/artifacts/evaluation", files)
        client.set_terminated(run.run_id)
    return str(run.run_id)


def runs_tagged(registry: Registry, tag: str, value: str) -> Iterator[Any]:
    """Newest first. `value` is ours, never a user's."""
    if registry.exists():
        with registry.mlflow() as client:
            experiments = [registry.experiment.experiment_id]
            yield from pages(client.search_runs, experiments, f"tags.`{tag}` = '{value}'")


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
    """Copy a run's settings and loss curves, and nothing that it has on other domains."""
    info, params = run.info, run.data.params
    with registry.mlflow() as client:
        copy = client.create_run(info.experiment_id, info.start_time, run.data.tags).info.run_id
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
