"""What the steps of one `learn` share, and what each domain's step hands back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from cfr_ray.data.location import Location
from cfr_ray.registry.store import Registry
from cfr_ray.runtime.cache import Cache
from cfr_ray.runtime.executor import Context, TrainingPlan
from cfr_ray.stages.store import NewExpert
from cfr_ray.training.result import TrainingResult
from cfr_ray.workflows.call_settings import CallSettings
from cfr_ray.workflows.learn.checks import CheckedDomain
from cfr_ray.workflows.learn.flags import LearnFlags


@dataclass(frozen=True)
class Job:
    context: Context
    registry: Registry
    call: CallSettings
    flags: LearnFlags
    cache: Cache
    why: dict[str, str] = field(default_factory=dict)
    """By domain, why it got a head or a LoRA."""

    def warn(self, warnings: Iterable[str]) -> None:
        self.context.progress.warn(warnings)

    def checkpoints(self, domain: CheckedDomain) -> Location:
        return self.cache.checkpoints(domain.name) / domain.digest


@dataclass(frozen=True)
class Prepared:
    """A domain that is ready to train. Several of them share one start of the workers."""

    training: TrainingPlan | None
    finish: Callable[[TrainingResult | None], NewExpert]
    """Makes the expert from the result of `training`."""
