"""Teach one frozen model new domains, one at a time, without forgetting."""

import os as _os

# These libraries read their switches when they are imported, and report home by default.
for _name, _value in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}.items():
    _os.environ.setdefault(_name, _value)

from importlib import import_module as _import_module  # noqa: E402
from typing import TYPE_CHECKING as _TYPE_CHECKING  # noqa: E402

from cfr_ray.errors import (  # noqa: E402
    CfrError,
    DataError,
    InputError,
    NotFoundError,
    SettingsError,
    StorageError,
    TrainingError,
)
from cfr_ray.results import (  # noqa: E402
    Answer,
    Check,
    Collected,
    Comparison,
    Evaluation,
    Exported,
    Forgotten,
    Predictions,
    Released,
    Releases,
    Report,
    Status,
)
from cfr_ray.settings import Settings  # noqa: E402

if _TYPE_CHECKING:
    from cfr_ray.agent import Agent

__all__ = [
    "Agent",
    "Answer",
    "CfrError",
    "Check",
    "Collected",
    "Comparison",
    "DataError",
    "Evaluation",
    "Exported",
    "Forgotten",
    "InputError",
    "NotFoundError",
    "Predictions",
    "Released",
    "Releases",
    "Report",
    "Settings",
    "SettingsError",
    "Status",
    "StorageError",
    "TrainingError",
]


def __getattr__(name: str) -> object:
    """Load the agent on first use, so that a worker imports only its own stage."""
    if name == "Agent":
        return _import_module("cfr_ray.agent").Agent
    raise AttributeError(f"module 'cfr_ray' has no attribute {name!r}")
