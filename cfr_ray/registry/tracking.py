"""MLflow runs. The one behind a release has its settings, loss curve and metric matrix."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlflow.entities import Metric, Param

from cfr_ray.config.requested import flatten
from cfr_ray.config.settings import Settings
from cfr_ray.data.weights import Files
from cfr_ray.evaluation.metrics import continual_metrics
from cfr_ray.registry.manifest import Manifest
from cfr_ray.registry.store import Registry, pages
from cfr_ray.training.result import TrainingResult

_EXPERT_TAG = "cfr.expert"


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
        tags |= {"cfr.domain": learned.name, _EXPERT_TAG: learned.expert}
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


def loss_curve(registry: Registry, expert: str) -> list[float]:
    """Empty if the expert was enrolled, or its run has been deleted."""
    for run in runs_tagged(registry, _EXPERT_TAG, expert):
        with registry.mlflow() as client:
            points = client.get_metric_history(run.info.run_id, "loss")
        return [point.value for point in sorted(points, key=lambda point: point.step)]
    return []


def _key(text: str) -> str:
    return "".join(c if c.isalnum() or c in " -" else "" for c in text)[:200]
