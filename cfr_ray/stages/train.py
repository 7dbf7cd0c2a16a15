"""Training: an expert from each plan's encoded rows."""

from collections.abc import Iterator, Sequence

from cfr_ray.data.location import Location
from cfr_ray.errors import DivergedError
from cfr_ray.runtime import cache
from cfr_ray.runtime.executor import Context, TrainingPlan
from cfr_ray.training.fallbacks import STARTS_AGAIN, notes
from cfr_ray.training.result import TrainingResult, is_finished, load_result


def train_experts(
    context: Context, title: str, plans: Sequence[TrainingPlan]
) -> Iterator[TrainingResult]:
    """Run the trainings, each from what its folder holds of an earlier attempt.

    The results come in order. A failed one raises in its turn, so those before it can be released.
    """
    left = [plan for plan in plans if not is_finished(plan.folder)]
    errors: dict[Location, Exception | None] = {}
    if left:
        steps = sum(plan.steps for plan in left)
        with context.progress.stage(f"{title}: training", steps) as advance:
            again = left
            while again:
                ends = context.executor.train(again, context.scratch, advance)
                errors |= {plan.folder: error for plan, error in zip(again, ends, strict=True)}
                # Ray Train restarts workers only a few times, and halving may take more.
                again = [plan for plan in again if STARTS_AGAIN in str(errors[plan.folder])]
            if error := errors.get(plans[0].folder):
                raise error
        for plan in left:
            for note in notes(plan.folder):
                context.progress.note(f"{plan.data.domain or title}: {note}")
    return (_result(plan, errors.get(plan.folder)) for plan in plans)


def _result(plan: TrainingPlan, error: Exception | None) -> TrainingResult:
    if error:
        raise error
    with cache.reachable():
        result = load_result(plan.folder)
    if not result.weights:
        plan.folder.delete_folder()
        raise DivergedError(
            f"Training diverged at step {len(result.losses)}: the loss or the weights are not "
            "finite. Its expert was not released. Lower train.learning_rate or, if it trained in "
            "float16, set train.dtype=float32."
        )
    return result
