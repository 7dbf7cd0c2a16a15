"""Refusing a `learn` that cannot fit in memory. An encoder counts, since it has torch."""

from functools import cached_property

import numpy as np

from cfr_ray.config.settings import Settings
from cfr_ray.models.memory import Footprint, TrainingLoad
from cfr_ray.runtime.executor import Executor
from cfr_ray.runtime.loaded_model import LoadedModel
from cfr_ray.workflows.learn.plan import ExpertPlan


class MemoryCheck:
    def __init__(self, executor: Executor, settings: Settings) -> None:
        self._executor, self._settings = executor, settings

    def require_room(self, plan: ExpertPlan, lengths: np.ndarray | None = None) -> None:
        """`lengths` are its training rows' tokens, which are known once they are encoded."""
        if not (plan.uses_backbone and self._footprint):
            return
        domain = plan.domain
        load = TrainingLoad(domain.train.has_images)
        if lengths is not None:
            fit = lengths[~domain.validation]
            load = TrainingLoad(load.has_images, len(fit), int(fit.min()), int(fit.max()))
        self._footprint.require_room(domain.settings, load if plan.trains else None)

    @cached_property
    def _footprint(self) -> Footprint | None:
        found: Footprint | None
        (found,) = self._executor.stream(self._settings, [_CountWeights()])
        return found


class _CountWeights:
    def run(self, model: LoadedModel) -> Footprint | None:
        count = getattr(model.method, "footprint", None)
        return count(model.device) if count else None
