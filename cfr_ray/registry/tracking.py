"""The MLflow run behind a release: its settings, loss curve and metric matrix."""

import json
import time
from collections.abc import Mapping, Sequence

from mlflow.entities import Metric, Param

from cfr_ray.configuration import flatten
from cfr_ray.evaluation.metrics import continual_metrics
from cfr_ray.registry.manifest import Manifest
from cfr_ray.registry.store import Registry

DOMAIN_TAG = "cfr.domain"


def log_run(
    registry: Registry, manifest: Manifest, losses: Sequence[float], skipped: Mapping[str, int]
) -> str:
    """Return the id of a finished run. The loss is plotted by step, and accuracy by stage."""
    points = [("loss", loss, step) for step, loss in enumerate(losses, 1)]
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
        tags |= {DOMAIN_TAG: learned.name, "cfr.expert": learned.expert}
    names = [domain.name for domain in manifest.domains]
    matrix = {
        "columns": names,
        "data": [[s.accuracy.get(n) for n in names] for s in manifest.stages],
    }
    now = int(time.time() * 1000)
    with registry.mlflow() as client:
        run = client.create_run(registry.experiment.experiment_id, now, tags, manifest.change).info
        client.log_batch(
            run.run_id,
            [Metric(key, value, now, step) for key, value, step in points],
            [Param(key, str(value)) for key, value in flatten(manifest.settings.model_dump())],
        )
        files = {"matrix.json": json.dumps(matrix).encode()}
        registry.shelf.write(f"{run.run_id}/artifacts/evaluation", files)
        client.set_terminated(run.run_id)
    return str(run.run_id)


def _key(text: str) -> str:
    return "".join(c if c.isalnum() or c in " -" else "" for c in text)[:200]
