"""A release as the results that users see."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cfr_ray.config.lifetimes import WITHOUT_HEADS, plain_key
from cfr_ray.config.plugins import METHODS
from cfr_ray.config.settings import Settings
from cfr_ray.config.values import flatten
from cfr_ray.evaluation.metrics import continual_metrics
from cfr_ray.evaluation.record import Score
from cfr_ray.registry.manifest import Release, Stage
from cfr_ray.results import DomainStatus, Evaluation, Status

_URI = re.compile(r"^([\w+.-]+://)(?:.*@)?([^?#]*).*", re.DOTALL)
_URI_SETTINGS = ("serve.", "cache.", "data.images")


def status_of(agent: str, release: Release, aliases: Mapping[str, int]) -> Status:
    manifest = release.manifest
    return Status(
        agent=agent,
        release=release.number,
        champion=aliases.get("champion"),
        challenger=aliases.get("challenger"),
        method=manifest.settings.method,
        backbone=manifest.settings.backbone.model,
        domains=[
            DomainStatus(
                name=d.name,
                rows=d.rows,
                model_labelled=d.model_labelled,
                expert_sha256=d.expert,
                via="head" if d.by_head else "lora",
                merged=list(d.parts),
            )
            for d in manifest.domains
        ],
        router_sha256=manifest.router_sha256,
        settings=shown_values(manifest.defaults, _changed_keys(manifest.defaults)),
    )


def shown_values(settings: Settings, keys: Iterable[str]) -> dict[str, Any]:
    """Return these settings' values. A URI loses its user, password and query."""
    values = dict(flatten(settings.model_dump(mode="json")))
    shown = {key: values[key] for key in keys if key in values}
    for key, value in shown.items():
        if isinstance(value, str) and plain_key(key).startswith(_URI_SETTINGS):
            shown[key] = _URI.sub(r"\1\2", value)
    return shown


def _changed_keys(defaults: Settings) -> list[str]:
    """Return the keys that are not at their built-in values, but for the models' identities."""
    built_in = dict(flatten(Settings().model_dump()))
    if defaults.method in METHODS and not defaults.spec.has_heads:
        built_in |= WITHOUT_HEADS
    return [
        key
        for key, value in flatten(defaults.model_dump())
        if (key, value) not in built_in.items()
        and key not in ("method", "backbone.model")
        and not key.endswith("revision")
    ]


def evaluation_of(release: Release) -> Evaluation:
    scores = {domain.name: domain.score for domain in release.manifest.domains}
    marked = {d.name: n for d in release.manifest.domains if (n := d.model_labelled_tests)}
    summary = summarise(release.number, release.stages, scores)
    return summary.model_copy(update={"model_labelled": marked})


def summarise(
    release: int, stages: Sequence[Stage], scores: Mapping[str, Score | None]
) -> Evaluation:
    return Evaluation(
        release=release,
        domains=list(scores),
        stages=[stage.release or release for stage in stages],
        matrix=[[stage.accuracy.get(name) for name in scores] for stage in stages],
        routing={name: score.routing if score else None for name, score in scores.items()},
        turned_away={name: score.share("base") for name, score in scores.items() if score},
        metrics=continual_metrics([(stage.learned, stage.accuracy) for stage in stages]),
        unanswered={name: score.unanswered for name, score in scores.items() if score},
        cut={name: score.cut for name, score in scores.items() if score and score.cut},
        traffic={name: score.traffic for name, score in scores.items() if score},
        strict={name: s.strict for name, s in scores.items() if s and s.strict is not None},
        fields={name: s.fields for name, s in scores.items() if s and s.wholly_right is not None},
        wholly_right={
            n: s.wholly_right for n, s in scores.items() if s and s.wholly_right is not None
        },
        in_scope_accuracy={n: s.in_scope for n, s in scores.items() if s and s.refused is not None},
        out_of_scope_recall={
            n: s.refused for n, s in scores.items() if s and s.refused is not None
        },
    )
