"""Giving a server an agent to start from, and the settings of its `--config`."""

import logging
from typing import Any

from cfr_ray.config.lifetimes import commands_using
from cfr_ray.config.requested import RequestedSettings, fixed_keys
from cfr_ray.config.values import with_values
from cfr_ray.registry.manifest import Release
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.executor import Executor
from cfr_ray.runtime.locks import changing
from cfr_ray.runtime.progress import Progress
from cfr_ray.stages.commit import Change
from cfr_ray.workflows.call_settings import CallSettings
from cfr_ray.workflows.revise import apply

logger = logging.getLogger(__name__)


def begin(
    registry: Registry, requested: RequestedSettings, executor: Executor, progress: Progress
) -> dict[str, Any]:
    """Release an empty agent unless there is one, and return the config's settings for `serve`.

    Raises SettingsError if the config names other models than the agent has.
    """
    call = CallSettings.of(registry.head(), requested, executor.has_gpu)
    if call.start is None:
        _release_empty(registry, call, executor, progress)
    elif unused := _unused(call.start, requested):
        logger.warning(
            "Agent %s exists, so it keeps its own %s. `learn` applies another value.",
            registry.agent,
            ", ".join(unused),
        )
    return {key: value for key, value in requested.config.items() if _is_for_serve(key)}


def _release_empty(
    registry: Registry, call: CallSettings, executor: Executor, progress: Progress
) -> None:
    settings, defaults = call.on(None)
    settings = with_values(settings, {"review.mode": "auto"})  # There is nothing to review.
    with changing(registry):
        if registry.head() is None:
            registry.create()
            apply(registry, Change("begin", None, settings, defaults, (), None), executor, progress)
            progress.note(f"{registry.agent} is a new agent, which knows no domain yet")


def _is_for_serve(key: str) -> bool:
    return key != "preset" and "serve" in commands_using(key)


def _unused(head: Release, requested: RequestedSettings) -> list[str]:
    """Return the config's keys that only a new agent takes, where this one has other values."""
    defaults = head.manifest.defaults
    return [
        key
        for key, value in requested.config.items()
        if not (key == "preset" or _is_for_serve(key) or key.startswith(fixed_keys(defaults)))
        and with_values(defaults, {key: value}) != defaults
    ]
