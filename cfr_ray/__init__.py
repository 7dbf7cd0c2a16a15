"""Teach one frozen model new domains, one at a time, without forgetting."""

import os as _os

# By default, these libraries report home or draw their own bars. Some read this on import.
for _name, _value in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}.items():
    _os.environ.setdefault(_name, _value)

from importlib import import_module as _import_module  # noqa: E402
from typing import TYPE_CHECKING as _TYPE_CHECKING  # noqa: E402

if _TYPE_CHECKING:
    from cfr_ray.agent import Agent
    from cfr_ray.config.settings import Settings
    from cfr_ray.errors import (
        CfrError,
        DataError,
        InputError,
        NotFoundError,
        SettingsError,
        StorageError,
        TeacherError,
        TrainingError,
    )
    from cfr_ray.results import (
        Answer,
        Check,
        Collected,
        Comparison,
        Evaluation,
        Exported,
        Forgotten,
        Inbox,
        Merged,
        MergeSuggestions,
        Predictions,
        Released,
        Releases,
        Report,
        Status,
        Upgraded,
    )
    from cfr_ray.workflows.key_results import Erased, Keys, NewKey
    from cfr_ray.workflows.label.result import Labelled

__all__ = [
    "Agent",
    "Answer",
    "CfrError",
    "Check",
    "Collected",
    "Comparison",
    "DataError",
    "Erased",
    "Evaluation",
    "Exported",
    "Forgotten",
    "Inbox",
    "InputError",
    "Keys",
    "Labelled",
    "MergeSuggestions",
    "Merged",
    "NewKey",
    "NotFoundError",
    "Predictions",
    "Released",
    "Releases",
    "Report",
    "Settings",
    "SettingsError",
    "Status",
    "StorageError",
    "TeacherError",
    "TrainingError",
    "Upgraded",
]


def __getattr__(name: str) -> object:
    """Load each name on first use, so that a worker imports only its own stage."""
    if name not in __all__:
        raise AttributeError(f"module 'cfr_ray' has no attribute {name!r}")
    kind = "errors" if name.endswith("Error") else "results"
    kind = "workflows.key_results" if name in ("Erased", "Keys", "NewKey") else kind
    module = {
        "Agent": "agent",
        "Labelled": "workflows.label.result",
        "Settings": "config.settings",
    }.get(name, kind)
    return getattr(_import_module(f"cfr_ray.{module}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
